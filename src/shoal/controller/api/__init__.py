"""What clients can ask of the controller, independent of HTTP."""
