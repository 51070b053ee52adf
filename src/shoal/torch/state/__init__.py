"""The state of a run: its entries as plain values, their hashes, and the lock on them."""
