"""The environment variables that a node adds to those of a worker's launch message."""

import os
from pathlib import Path

from shoal.node.files import NodeFiles
from shoal.protocol import environment
from shoal.protocol.messages import Launch


def worker_variables(
    launch: Launch, files: NodeFiles, import_path: Path | None, port: int
) -> dict[str, str]:
    """Return a worker's whole environment. `port` is its gang's MASTER_PORT, or 0."""
    # The scheduler numbers a node's GPUs from 0, among those that the node itself may use.
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    devices = [dict[int | str, str](enumerate(allowed)).get(g, str(g)) for g in launch.gpus]
    variables = launch.environment | {
        "CUDA_VISIBLE_DEVICES": ",".join(devices),
        environment.CONTACT_FILE: str(files.contact),
        environment.SCRATCH: str(files.scratch(launch.worker)),
    }
    if "TORCHELASTIC_RUN_ID" in variables:
        variables["TORCHELASTIC_ERROR_FILE"] = str(files.error_file(launch.worker))
    if import_path is not None:
        paths = [variables.get("PYTHONPATH"), str(import_path)]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if port:
        variables["MASTER_PORT"] = str(port)
    return variables
