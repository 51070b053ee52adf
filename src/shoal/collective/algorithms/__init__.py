"""The algorithms of the collectives, and the fixed order of reductions."""
