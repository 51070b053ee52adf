"""The Ray engine, which runs a node agent on each node of a Ray cluster."""
