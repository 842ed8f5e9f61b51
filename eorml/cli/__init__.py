"""The `eorml` command."""
