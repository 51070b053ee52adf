"""`shoal.log()`, which imports neither NumPy nor torch."""
