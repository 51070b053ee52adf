"""What a node provides for a batch job's command: its script, its job's description, a Python."""

import sys
from pathlib import Path

from msgspec.structs import replace

from shoal.protocol import environment
from shoal.protocol.codec import encode
from shoal.protocol.messages import Launch
from shoal.records.batch import NODE_PYTHON


def prepared(launch: Launch, scratch: Path) -> Launch:
    """Write a launch's files into `scratch`, and return it with their paths in their place."""
    files = [
        (environment.SCRIPT, "script", launch.script),
        (environment.INFO, "job.json", encode(launch.info) if launch.info else b""),
        (environment.CERTIFICATE, "controller.pem", launch.certificate.encode()),
    ]
    paths = {}
    for variable, name, content in files:
        if content:
            scratch.mkdir(mode=0o700, exist_ok=True)
            (path := scratch / name).write_bytes(content)
            path.chmod(0o700 if variable == environment.SCRIPT else 0o600)
            paths[variable] = str(path)
    return replace(
        launch,
        command=_command(launch.command),
        environment=launch.environment | paths,
        script=b"",
        info=None,
    )


def _command(command: tuple[str, ...]) -> tuple[str, ...]:
    """Resolve `NODE_PYTHON`, so that the job's PYTHONPATH and directory cannot affect it."""
    if command[0] != NODE_PYTHON or len(command) < 2:
        return command
    # An editable install need not be on `sys.path`.
    path = [*filter(None, sys.path), str(Path(__file__).parents[2])]
    code = (
        f"import runpy, sys; sys.path[:] = {path!a}; "
        f"runpy.run_module({command[1]!a}, run_name='__main__')"
    )
    return (sys.executable, "-I", "-S", "-X", "utf8", "-c", code, *command[2:])
