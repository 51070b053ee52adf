"""`shoal.world()`: connects the ranks of a gang job, and returns their communicator."""

import threading
from contextlib import closing

from shoal.collective import Communicator, Interrupt, Mesh, connect
from shoal.errors import InvalidArgument, PeerLost, PeerTimeout
from shoal.records.jobs import Mode
from shoal.records.membership import View
from shoal.training import arguments
from shoal.training.controller_client import controller_client_for
from shoal.training.given_up import leaving_if_given_up
from shoal.training.worker_environment import (
    WorkerEnvironment,
    address_of,
    endpoint_of,
    worker_environment,
)


class _Default(float):
    """A float subclass that distinguishes the default timeout from one that was passed."""


_DEFAULT_TIMEOUT = _Default(1800.0)
_lock = threading.Lock()
_world: tuple[Communicator, Mesh] | None = None


def world(timeout: float | None = _DEFAULT_TIMEOUT) -> Communicator:
    """Return the communicator of this gang, or one of a single rank under plain `python`.

    The first call waits for every rank to make it. Later calls return the same communicator.
    `timeout` is how many seconds any one wait for another rank may last. It holds until a later
    call gives another.
    """
    global _world
    is_given = timeout is not _DEFAULT_TIMEOUT
    if timeout is not None:
        timeout = arguments.seconds("timeout", timeout)
        timeout = timeout if timeout < threading.TIMEOUT_MAX else None
    with _lock:
        env = worker_environment()
        if _world is None:
            if env is None or env.max_workers == 1:
                mesh = Mesh.alone()
            else:
                with leaving_if_given_up(env.worker.slot):
                    mesh = _join(env, timeout)
            _world = Communicator(mesh), mesh
        communicator, mesh = _world
        if is_given:
            mesh.set_timeout(timeout)
        return communicator


def _join(env: WorkerEnvironment, timeout: float | None) -> Mesh:
    """Exchange addresses with the other ranks through the controller, and connect to them."""
    if env.mode is not Mode.GANG:
        raise InvalidArgument(
            "shoal.world() needs a fixed set of ranks, and this job is elastic. "
            f"Run it with -n {env.max_workers}, or use shoal.iterate."
        )
    client, rank = controller_client_for(env), env.worker.slot
    interrupt = Interrupt()
    with closing(env.listen()) as listener:
        address = address_of(listener)
        client.report_presence(world=address, worlds=env.next_number("worlds"))
        view = client.wait(lambda view: address in view.world or view.absent, timeout)
        if address not in view.world:
            raise _join_error(view, timeout)
        peers = [endpoint_of(peer) for peer in view.world]
        return connect(listener, rank, peers, generation=0, interrupt=interrupt, timeout=timeout)


def _join_error(view: View, timeout: float | None) -> PeerLost:
    if view.absent:
        return PeerLost(
            f"rank {view.absent[0]} exited without calling shoal.world(). Every rank must call it."
        )
    return PeerTimeout(
        f"not every rank called shoal.world() within {timeout:g} s. Check that all of them "
        "reach it, or raise its timeout."
    )
