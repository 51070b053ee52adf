"""How a new generation begins: its members agree on the state, and on who does what."""

from collections.abc import Callable

from msgspec import Struct

from shoal.collective import Mesh
from shoal.errors import Mismatch
from shoal.protocol.codec import decode, encode
from shoal.records.membership import View
from shoal.training.partitions import assign
from shoal.training.replica import Replica, Snapshot, StateSignature, StateVersion
from shoal.training.state.packing import BufferPool, decode_layout
from shoal.training.worker_group import gather


class MemberState(Struct, frozen=True):
    """What a member brings to the meeting."""

    identity: StateSignature
    settings: dict[str, bool | int | str | None]
    stamp: StateVersion | None
    loaded: list[int]


class _Decision(Struct, frozen=True):
    source: int  # the rank whose state everybody takes
    behind: list[int]
    owners: list[int]


def sync_state(
    mesh: Mesh, view: View, standing: MemberState, replica: Replica, resume: Callable[[], Snapshot]
) -> list[int]:
    """Bring every replica to the furthest state, and return the rank that owns each partition.

    If no member has a state, rank 0 gets one from `resume`.
    """
    standings = [decode(data, MemberState) for data in gather(mesh, encode(standing))]
    proposal = encode(_decide(standings, view)) if standings else None
    decision = decode(mesh.broadcast_message(proposal, 0), _Decision)
    if mesh.rank == decision.source and replica.stamp is None:
        replica.adopt(resume())
    if decision.behind:
        _share_state(mesh, decision, replica)
    return decision.owners


def _decide(standings: list[MemberState], view: View) -> _Decision:
    for member, standing in zip(view.members, standings, strict=True):
        _require_same_call(view.members[0].slot, standings[0], member.slot, standing)
    stamps = [standing.stamp for standing in standings]
    furthest = max((stamp for stamp in stamps if stamp is not None), default=None)
    source = stamps.index(furthest)
    behind = [
        r for r, stamp in enumerate(stamps) if r != source and (not stamp or stamp != furthest)
    ]
    # Loading for the sake of even shares is wasted if more workers are about to join.
    more_will_join = len(view.slots) > len(view.members)
    loaded = [standing.loaded for standing in standings]
    owners = assign(standings[0].identity.partitions, loaded, avoid_loads=more_will_join)
    return _Decision(source, behind, owners)


def _require_same_call(first_slot: int, first: MemberState, slot: int, other: MemberState) -> None:
    if first.identity != other.identity:
        ours, theirs = first.identity.contrast(other.identity)
    elif first.settings != other.settings:
        name = next(
            name for name, value in first.settings.items() if other.settings.get(name) != value
        )
        ours, theirs = (f"{name}={one.settings.get(name)!r}" for one in (first, other))
    else:
        return
    raise Mismatch(
        f"worker {first_slot} made this call with {ours}, but worker {slot} with {theirs}. "
        "All workers must make the same calls in the same order."
    )


def _share_state(mesh: Mesh, decision: _Decision, replica: Replica) -> None:
    source, is_for_all = decision.source, len(decision.behind) == mesh.size - 1
    snapshot = replica.snapshot() if mesh.rank == source else None
    header = encode((snapshot.stamp, snapshot.state.layout.encoded.decode())) if snapshot else None
    stamp, layout = decode(mesh.broadcast_message(header, source), tuple[StateVersion, str])
    if snapshot is not None and is_for_all:
        mesh.broadcast(snapshot.state.buffer, source)
    elif snapshot is not None:
        for rank in decision.behind:
            mesh.send(rank, snapshot.state.buffer)
    elif mesh.rank in decision.behind:
        state = BufferPool().take(decode_layout(layout.encode()))
        if is_for_all:
            mesh.broadcast(state.buffer, source)
        else:
            mesh.recv_into(source, state.buffer)
        replica.adopt(Snapshot(stamp, state))
