"""The scheduling cycle: placing pending jobs, with backfill reservations."""
