"""The subcommands of `shoal`, one module for each group."""
