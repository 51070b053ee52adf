"""The scheduler's state: nodes, queues, jobs and their resource usage."""
