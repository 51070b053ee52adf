"""Limits on workers that the kernel enforces, with cgroup v2.

    SUBTREE/                    delegated to shoal (`subtree.py`)
        daemons/                the agents and fork servers, and what else was in SUBTREE
        NODE/                   one node's (`node_cgroups.py`)
            JOB.SLOT.ATTEMPT/   one worker, with its supervisor and its execs (`worker_cgroup.py`)

Only the agent writes here, so a supervisor needs no privilege.
"""
