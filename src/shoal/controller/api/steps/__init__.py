"""The controller's part in steps: their shares and records, and the relay of their tasks."""
