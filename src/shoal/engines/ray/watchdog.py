"""Detection of a frozen agent on Ray, whose process the controller cannot see."""

import asyncio
from typing import Any

import ray

from shoal.engines.ray.connection import in_thread
from shoal.node.freezes import NODE_TIMEOUT

_INTERVAL = 5.0


async def kill_if_frozen(actor: Any) -> None:
    """Call an actor now and then, and kill it if it stops answering. Returns once it is dead.

    Intervals are counted, not timed, so a controller that was itself frozen blames nobody.
    """
    # An actor's start may wait for its runtime environment to be installed.
    time_left = 15 * NODE_TIMEOUT
    answer: asyncio.Future[bool] | None = None
    try:
        while time_left > 0:
            answer = answer or asyncio.ensure_future(await in_thread(actor.__ray_ready__.remote))
            await asyncio.sleep(_INTERVAL)
            time_left -= _INTERVAL
            if answer.done():
                if isinstance(error := answer.exception(), ray.exceptions.ActorDiedError):
                    return
                answer, time_left = None, time_left if error else NODE_TIMEOUT
        await in_thread(lambda: ray.kill(actor))
    finally:
        if answer is not None and not answer.cancel():
            answer.exception()  # or asyncio would log it
