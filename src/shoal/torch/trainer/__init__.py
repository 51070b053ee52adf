"""`shoal.torch.train` and its parts."""
