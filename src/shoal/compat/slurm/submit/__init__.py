"""From a script and its options to a request, and from that to a submitted job."""
