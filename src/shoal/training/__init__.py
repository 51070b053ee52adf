"""What runs inside a worker: `world()`, `iterate`, and their recovery from faults."""
