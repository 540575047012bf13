"""The `mbt-run` command."""
