"""Other systems' commands, translated into shoal jobs."""
