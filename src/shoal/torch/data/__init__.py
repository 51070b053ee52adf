"""The batches of a run, each of which any worker can make from its epoch and its index."""
