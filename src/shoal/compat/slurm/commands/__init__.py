"""The commands. Each is the module of its name, with `main(argv) -> int`."""
