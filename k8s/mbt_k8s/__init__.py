"""Renders, submits, watches and diagnoses Kubernetes Jobs, and reaches pods by port-forward."""
