"""The web dashboard: HTML pages that show the queues, jobs, nodes and usage."""
