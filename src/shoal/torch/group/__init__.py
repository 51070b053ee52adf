"""The process group behind the `shoal` backend."""
