"""The spec: its schema, how it is read from YAML, and the cells it asks for."""
