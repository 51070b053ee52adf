"""Detection of a frozen agent on this machine, whichever controller started it."""

import asyncio
from pathlib import Path

from shoal.node import freezes, processes


async def kill_frozen_agents(directory: Path) -> None:
    """Kill each agent of the node in `directory` that stays frozen, until cancelled."""
    timers: list[freezes.FreezeTimer] = []
    while True:
        await asyncio.sleep(freezes.CHECK_INTERVAL)
        if all(processes.has_exited(timer.pid) for timer in timers):
            pids = processes.running_module("shoal.node", directory)
            timers = [freezes.FreezeTimer(pid) for pid in pids]
        for timer in timers:
            timer.kill_after(freezes.NODE_TIMEOUT)
