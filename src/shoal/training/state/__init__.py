"""Training state as flat buffers, for sending and checkpointing."""
