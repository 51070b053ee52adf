"""The soak, `make soak`: jobs of every kind run under seeded faults, and are then checked."""
