"""The `mfjax` command."""
