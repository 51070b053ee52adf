"""The subcommands of `shoal`: their list, and one module for each group of them.

To add one, decorate a function with `cli/parsing.py`, and list it here. Only the module of the
command that runs is imported. Scripts call commands in loops, so a module imports slow libraries
inside the functions that need them.
"""

# Under each heading of `--help`, each subcommand's name, and the module that has it by that name.
SECTIONS = {
    "Commands": {
        "run": "run",
        "submit": "jobs",
        "jobs": "jobs",
        "status": "jobs",
        "elements": "arrays",
        "why": "jobs",
        "events": "jobs",
        "logs": "output",
        "fetch": "output",
        "wait": "jobs",
        "cancel": "control",
        "hold": "control",
        "release": "control",
        "requeue": "control",
        "update": "control",
        "signal": "jobs",
        "shell": "terminal",
        "exec": "terminal",
        "rerun": "arrays",
        "slurm": "slurm",
        "dshell": "dshell",
        "federated": "federated",
    },
    "The cluster": {
        "up": "up",
        "reload": "up",
        "backup": "up",
        "dashboard": "up",
        "queues": "cluster",
        "usage": "history",
        "export": "history",
        "simulate": "simulate",
        "nodes": "cluster",
        "join": "join",
        "tokens": "cluster",
    },
}
