"""Running a job under its owner's Unix account. All that changes privileges is in `privileges`."""
