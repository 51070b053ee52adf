"""The controller: the process that schedules jobs and serves node agents, workers and clients.

It adds storage and networking to `shoal.lifecycle`, the job state machine, which does no I/O.
"""
