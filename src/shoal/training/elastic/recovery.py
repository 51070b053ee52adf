"""State sync: after a membership change, the workers agree on the state and on partition owners."""

from collections.abc import Callable

from msgspec import Struct, field

from shoal.collective import Mesh
from shoal.errors import Mismatch
from shoal.protocol.codec import decode, encode
from shoal.records.membership import View
from shoal.training.partitions import assign
from shoal.training.replica import Replica, Snapshot, StateSignature, StateVersion
from shoal.training.state.packing import BufferPool, decode_layout
from shoal.training.worker_group import gather


class MemberState(Struct, frozen=True):
    """What a worker tells rank 0 in a state sync: its arguments, state version and partitions."""

    signature: StateSignature = field(name="identity")
    settings: dict[str, bool | int | str | None]
    version: StateVersion | None = field(name="stamp")
    loaded: list[int]
    # A file that it has put in its `checkpoint=` directory, or None if it has no directory.
    marker: str | None = field(name="marker", default=None)


class _Decision(Struct, frozen=True):
    """Rank 0's answer in a state sync: who sends the state, who needs it, and partition owners."""

    source: int  # the rank whose state everybody takes
    behind: list[int]
    owners: list[int]
    is_shared: bool = field(name="is_shared", default=True)


def sync_state(
    mesh: Mesh,
    view: View,
    member_state: MemberState,
    replica: Replica,
    resume: Callable[[], Snapshot],
    sees_marker: Callable[[str | None], bool],
) -> tuple[list[int], bool]:
    """Bring every replica to the newest state. If none has one, rank 0 gets it from `resume`.

    Return the rank that owns each partition, and whether all have the same `checkpoint=` directory,
    which is so if rank 0 sees the marker of each.
    """
    member_states = [decode(data, MemberState) for data in gather(mesh, encode(member_state))]
    is_shared = all(sees_marker(other.marker) for other in member_states[1:])
    proposal = encode(_decide(member_states, view, is_shared)) if member_states else None
    decision = decode(mesh.broadcast_message(proposal, 0), _Decision)
    if mesh.rank == decision.source and replica.version is None:
        replica.load_snapshot(resume())
    if decision.behind:
        _share_state(mesh, decision, replica)
    return decision.owners, decision.is_shared


def _decide(member_states: list[MemberState], view: View, is_shared: bool) -> _Decision:
    for member, member_state in zip(view.members, member_states, strict=True):
        _require_same_call(view.members[0].slot, member_states[0], member.slot, member_state)
    versions = [member_state.version for member_state in member_states]
    newest = max((version for version in versions if version is not None), default=None)
    source = versions.index(newest)
    behind = [
        r
        for r, version in enumerate(versions)
        if r != source and (not version or version != newest)
    ]
    # Loading for the sake of even shares is wasted if more workers are about to join.
    more_will_join = len(view.slots) > len(view.members)
    loaded = [member_state.loaded for member_state in member_states]
    owners = assign(member_states[0].signature.partitions, loaded, avoid_loads=more_will_join)
    return _Decision(source, behind, owners, is_shared)


def _require_same_call(first_slot: int, first: MemberState, slot: int, other: MemberState) -> None:
    if first.signature != other.signature:
        ours, theirs = first.signature.describe_difference(other.signature)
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
    """Send the state from the source rank to the ranks that are behind."""
    source, is_for_all = decision.source, len(decision.behind) == mesh.size - 1
    snapshot = replica.snapshot() if mesh.rank == source else None
    header = (
        encode((snapshot.version, snapshot.state.layout.encoded.decode())) if snapshot else None
    )
    version, layout = decode(mesh.broadcast_message(header, source), tuple[StateVersion, str])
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
        replica.load_snapshot(Snapshot(version, state))
