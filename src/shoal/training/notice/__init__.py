"""`shoal.should_stop()` and `shoal.requeue()`, which import neither NumPy nor torch."""
