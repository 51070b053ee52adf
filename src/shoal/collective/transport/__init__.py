"""Moving bytes between ranks, over shared memory and TCP."""
