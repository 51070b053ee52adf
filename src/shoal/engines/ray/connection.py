"""Joining a Ray cluster as a driver, or saying in one line why that cannot be done."""

import asyncio
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import ray

import shoal
from shoal.engines.ray.managed import IMPORT_PATH
from shoal.errors import InvalidArgument, Unavailable

T = TypeVar("T")

NAMESPACE = "shoal"
_PACKAGE = Path(shoal.__file__).parent
_JOIN_TIMEOUT = 30.0
_WHICH_ADDRESS = "Give the HOST:PORT that `ray start --head` printed, auto, or new."


async def join(address: str) -> None:
    if address != "auto":
        _probe(address)
    try:
        # Ray puts its driver's directory on every agent's import path, where a user who can write
        # there could leave a module for root.
        with _without_stderr(), chdir("/"):
            await asyncio.wait_for(in_thread(lambda: _init(address)), _JOIN_TIMEOUT)
    except TimeoutError:
        raise Unavailable(
            f"{address} did not answer as a Ray cluster does within {_JOIN_TIMEOUT:g}s. "
            f"{_WHICH_ADDRESS} Run shoal up on one of the cluster's machines."
        ) from None
    except Exception as error:
        # Older releases of Ray raise an empty error while they handle the real one.
        real = error if str(error) else error.__context__ or error
        if isinstance(real, ray.exceptions.AuthenticationError):
            raise Unavailable(
                f"the Ray cluster at {address} needs its token, and this one is missing or wrong. "
                "Set RAY_AUTH_MODE=token, and set RAY_AUTH_TOKEN or copy ~/.ray/auth_token from "
                "its head."
            ) from None
        cause = " ".join(str(real).split()).rstrip(".")
        raise Unavailable(f"cannot join Ray at {address}: {cause}. {_WHICH_ADDRESS}") from None


async def in_thread(work: Callable[[], T]) -> T:
    """Run a blocking Ray call in a daemon thread, and return its result.

    Such calls block for ever if Ray's head is gone. A daemon thread still lets the process exit.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="shoal-ray", daemon=True).start()
    return await asyncio.wrap_future(outcome)


@contextmanager
def _without_stderr() -> Iterator[None]:
    """Discard stderr inside the block.

    Ray's core logs each failed attempt to connect there, whatever its settings.
    """
    with open(os.dup(2), "w") as stderr, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def _init(address: str) -> None:
    # The machines of a head of shoal's own all have this release, so it need not be shipped.
    shipped = None if IMPORT_PATH in os.environ else {"py_modules": [str(_PACKAGE)]}
    ray.init(
        address,
        namespace=NAMESPACE,
        runtime_env=shipped,
        logging_level=logging.CRITICAL,
        log_to_driver=False,
    )


def _probe(address: str) -> None:
    try:
        place = urlsplit(f"//{address}")
        host, port = place.hostname, place.port
    except ValueError:
        host = port = None
    if "://" in address or not host or not port:
        raise InvalidArgument(f"--ray {address!r} is not a Ray cluster's address. {_WHICH_ADDRESS}")
    try:
        socket.create_connection((host, port), timeout=5).close()
    except (OSError, ValueError) as error:
        raise Unavailable(f"cannot reach Ray at {address}: {error}. {_WHICH_ADDRESS}") from None
