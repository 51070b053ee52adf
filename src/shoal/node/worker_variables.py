"""The environment variables that a node adds to those of a worker's launch message."""

import os
from pathlib import Path
from pwd import struct_passwd

from shoal.node.files import NodeFiles
from shoal.node.gpus import MachineGpus
from shoal.protocol import environment, inheritance
from shoal.protocol.messages import Launch
from shoal.records.jobs import Mode


def worker_variables(
    launch: Launch, files: NodeFiles, import_path: Path | None, port: int
) -> dict[str, str]:
    """Return a worker's environment with what the agent knows: its files, and its gang's port.

    `port` is the MASTER_PORT, or 0.
    """
    files = files.for_job(launch.worker.job)
    variables = launch.environment | {
        environment.VISIBLE_GPUS: ",".join(map(str, launch.gpus)),
        environment.CONTACT_FILE: str(files.contact),
        environment.SCRATCH: str(files.scratch(launch.worker)),
    }
    if launch.is_batch:
        variables[environment.BATCH] = "1"
    elif variables.get(environment.MODE) == Mode.GANG:
        variables["TORCHELASTIC_ERROR_FILE"] = str(files.error_file(launch.worker))
    if import_path is not None:
        variables[environment.IMPORT_PATH] = str(import_path)
    if port:
        variables["MASTER_PORT"] = str(port)
    return variables


def owner_variables(launch: Launch, account: struct_passwd) -> dict[str, str]:
    """Return a worker's environment with the variables that name the account it runs under."""
    own = {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
    changes = {name: value for name, value in own.items() if name not in launch.fixed_variables}
    return inheritance.overridden(launch.environment, changes)


def final_variables(launch: Launch, files: NodeFiles) -> dict[str, str]:
    """Return a worker's whole environment, with the node's own variables and its GPUs' names.

    The supervisor calls this and not the agent, since a dead mount or GPU can block it.
    """
    variables = inheritance.on_node(launch.environment, launch.fixed_variables, files.spare_home)
    if import_path := variables.pop(environment.IMPORT_PATH, None):
        paths = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), import_path]))
        variables = inheritance.overridden(variables, {"PYTHONPATH": paths})
    if launch.gpus and not launch.gpus_are_named:
        variables[environment.VISIBLE_GPUS] = ",".join(MachineGpus().granted(launch.gpus))
    return variables
