"""`shoal.torch.Run`: the user's own training loop on the elastic core."""
