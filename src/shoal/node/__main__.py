"""The node agent as a process: `python -m shoal.node DIRECTORY [--tied HOME]`.

Its standard input is the node's lock, already held. With `--tied` it is a pipe instead: when that
closes, the agent ends its workers, removes HOME and exits, however the pipe's other end died.
"""

import argparse
import asyncio
import logging
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from shoal.node import processes
from shoal.node.agent import NodeAgent
from shoal.node.files import AgentSettings, NodeFiles
from shoal.protocol.codec import decode


async def serve(files: NodeFiles, tied_home: Path | None) -> None:
    loop = asyncio.get_running_loop()
    # Adopt the processes that a killed fork server leaves behind, so that they can be killed.
    processes.adopt_orphans()
    loop.add_signal_handler(signal.SIGCHLD, lambda: list(processes.reap()))
    agent = NodeAgent(files, decode(files.settings.read_bytes(), AgentSettings))
    task = asyncio.create_task(agent.run())
    parent_exited = False

    def stop() -> None:
        if not task.cancelling():
            task.cancel()

    def on_parent_exit() -> None:
        nonlocal parent_exited
        parent_exited = True
        loop.remove_reader(sys.stdin)
        stop()

    loop.add_signal_handler(signal.SIGTERM, stop)
    if tied_home is not None:
        loop.add_reader(sys.stdin, on_parent_exit)
    with suppress(asyncio.CancelledError):
        await task
    if parent_exited and tied_home is not None:
        shutil.rmtree(tied_home, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.node")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tied", type=Path)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    asyncio.run(serve(NodeFiles(arguments.directory), arguments.tied))


if __name__ == "__main__":
    main()
