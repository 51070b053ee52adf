"""Reading shoal's own TOML config."""
