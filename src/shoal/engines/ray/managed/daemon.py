"""The daemon that runs one Ray node: `python -m shoal.engines.ray.managed.daemon DIRECTORY`.

It is the subreaper of the node's processes, and ends those and no others. `ray stop` would end
every Ray process on the machine.
"""

import fcntl
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from shoal.engines.ray.managed import NAME_LABEL
from shoal.engines.ray.managed.addresses import with_port
from shoal.engines.ray.managed.head import Head, has_workers
from shoal.engines.ray.managed.process import NodeDirectory, NodeSettings
from shoal.node.processes import adopt_orphans
from shoal.protocol.codec import decode
from shoal.protocol.handshake import write_private
from shoal.protocol.home import Home
from shoal.util.machine_size import usable_cpus, usable_memory
from shoal.util.open_files import raise_open_files_limit

# A little longer than idle agents wait for a controller, since they then free their resources.
_HEAD_PATIENCE = 70.0
_OBJECT_STORE_BYTES = 80 << 20  # about Ray's least: shoal stores nothing there


def main(directory: NodeDirectory) -> None:
    settings = decode(directory.settings.read_bytes(), NodeSettings)
    # systemd-tmpfiles removes old files from /tmp, except under a directory that is locked.
    with suppress(OSError):
        fcntl.flock(os.open(directory.root, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
    adopt_orphans()
    raise_open_files_limit()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("it was stopped"))
    if settings.head:
        threading.Thread(target=_stop_with_parent, daemon=True).start()
    reaper = _start_reaper(directory)
    try:
        node = _start(settings, directory)
        write_private(directory.port, node.gcs_address.rpartition(":")[2].encode())
        is_needed = _need(settings, directory)
        while not (dead := _dead_parts(node)) and is_needed():
            time.sleep(1)
        if dead:
            _print_logs(directory)
            sys.exit(f"Ray's {dead[0]} has ended")
    except Exception:
        _print_logs(directory)
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_descendants()
        reaper.wait()
        shutil.rmtree(directory.root, ignore_errors=True)


def _start_reaper(directory: NodeDirectory) -> "subprocess.Popen[bytes]":
    """Start the process that cleans up if this one is killed, which Ray's agents would outlive."""
    return subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _; rm -rf "$DIRECTORY"; kill -s KILL -- "-$GROUP"'],
        env={"PATH": os.defpath, "DIRECTORY": str(directory.root), "GROUP": str(os.getpid())},
        stdin=subprocess.PIPE,
    )


def _start(settings: NodeSettings, directory: NodeDirectory) -> Any:
    """Start Ray's processes, on free ports.

    This uses the class behind `ray start`. That command cannot join a node over loopback alone,
    and always starts the API server, which asks the cloud metadata addresses where it runs.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from shoal.engines.ray.allocator import LABEL

    class NodeWithoutApiServer(Node):  # type: ignore[misc]
        def start_api_server(self, *_: Any, **__: Any) -> None:
            pass

    parameters = RayParams(
        gcs_address=with_port(*settings.head) if settings.head else None,
        node_ip_address=settings.address,
        node_name=settings.name,
        labels={NAME_LABEL: settings.name} | ({LABEL: settings.label} if settings.label else {}),
        num_cpus=max(1, int(usable_cpus())),
        memory=usable_memory(),
        object_store_memory=_OBJECT_STORE_BYTES,
        temp_dir=str(directory.ray),
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
    )
    return NodeWithoutApiServer(parameters, head=not settings.head, shutdown_at_exit=False)


def _dead_parts(node: Any) -> list[str]:
    dead = [kind for kind, _ in node.dead_processes()]
    with suppress(ChildProcessError):  # orphans come to a subreaper
        while not dead and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            dead = [kind for kind, _ in node.dead_processes()]
            if not dead:
                os.waitpid(ended.si_pid, 0)
    return dead


def _need(settings: NodeSettings, directory: NodeDirectory) -> Callable[[], bool]:
    """Return the function that says whether the node still has a purpose."""
    if head := settings.head:
        return lambda: not _refuses(head)
    home, needed_at = Home(Path(settings.home or "")), time.monotonic()

    def head_is_needed() -> bool:
        nonlocal needed_at
        if not Head.is_recorded(home, os.getpid()):
            return False  # no controller could find it again
        if home.is_locked():
            needed_at = time.monotonic()
        elif time.monotonic() - needed_at > _HEAD_PATIENCE:
            if has_workers(directory) is False and not home.is_locked():
                return False
            needed_at = time.monotonic()
        return True

    return head_is_needed


def _refuses(head: tuple[str, int]) -> bool:
    """Return whether the head has surely ended. Ray itself gives up on one that is silent."""
    try:
        socket.create_connection(head, timeout=2).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _stop_with_parent() -> None:
    select.select([sys.stdin], [], [])  # nothing is written, so this waits for its end
    os.kill(os.getpid(), signal.SIGTERM)


def _print_logs(directory: NodeDirectory) -> None:
    """Keep the ends of Ray's logs, whose directory is about to be removed."""
    for name in ("gcs_server.err", "gcs_server.out", "raylet.out", "raylet.err"):
        with suppress(OSError):
            text = (directory.ray / "session_latest" / "logs" / name).read_text(errors="replace")
            print(f"--- {name}\n{text[-4000:]}", flush=True)


def _end_descendants() -> None:
    me = psutil.Process()
    # A raylet that is asked to stop tells the head, which otherwise notices only after a minute.
    with suppress(psutil.Error):
        raylets = [child for child in me.children() if child.name() == "raylet"]
        for raylet in raylets:
            raylet.terminate()
        psutil.wait_procs(raylets, timeout=5)
    while left := me.children(recursive=True):
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=0.2)


if __name__ == "__main__":
    main(NodeDirectory(Path(sys.argv[1])))
