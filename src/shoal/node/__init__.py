"""The node agent, which starts, watches and stops a node's workers and keeps their logs.

    agent ── keeper ── shepherd ── the user's command, and whatever it starts
                    └─ shepherd ── ...

The agent talks to the controller. Each worker has a shepherd, which adopts the worker's orphans
and kills them all when the worker ends or the agent dies. The keeper is a small process with no
threads that forks shepherds cheaply, and cleans up after one that is itself killed.
"""
