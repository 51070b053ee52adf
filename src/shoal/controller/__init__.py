"""The I/O around `lifecycle`: its store, and the conversations with agents, workers and clients."""
