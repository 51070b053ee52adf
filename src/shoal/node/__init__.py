"""The node agent, which starts, watches and stops a node's workers and keeps their logs.

    agent ── fork server ── supervisor ── the user's command, and whatever it starts
                         └─ supervisor ── ...

The agent talks to the controller. Each worker has a supervisor, which adopts the worker's orphans
and kills them all when the worker ends or the agent dies. It then waits a moment for another
worker. The fork server is a small process with no threads that forks supervisors cheaply, and
cleans up after one that is itself killed.
The agent kills a fork server or a supervisor that stays frozen, and they kill a frozen agent.
"""
