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
    # The number, in its step, of the exchange that it is in. None between steps.
    exchange: int | None = field(name="exchange", default=None)


class SyncDecision(Struct, frozen=True):
    """Rank 0's answer in a state sync: who sends the state, who needs it, and who trains.

    Inside a step no state can be handed over. The workers that have it then finish the step among
    themselves, as a provisional group, and the others wait for the next sync.
    """

    source: int  # the rank whose state everybody takes
    behind: list[int]
    admitted: list[int]
    overtaken: list[int]  # ranks in an exchange that another has left
    owners: list[int]  # of each partition, as a place in `admitted`
    is_provisional: bool
    is_shared: bool  # all have the same `checkpoint=` directory


def sync_state(
    mesh: Mesh,
    view: View,
    member_state: MemberState,
    replica: Replica,
    resume: Callable[[], Snapshot],
    sees_marker: Callable[[str | None], bool],
) -> SyncDecision:
    """Bring every replica to the newest state. If none has one, rank 0 gets it from `resume`.

    The members share their `checkpoint=` directory if rank 0 sees the marker of each.
    """
    member_states = [decode(data, MemberState) for data in gather(mesh, encode(member_state))]
    is_shared = all(sees_marker(other.marker) for other in member_states[1:])
    proposal = (
        encode(_decide(member_states, view, mesh.hosts, is_shared)) if member_states else None
    )
    decision = decode(mesh.broadcast_message(proposal, 0), SyncDecision)
    if mesh.rank == decision.source and replica.version is None:
        replica.load_snapshot(resume())
    if decision.behind:
        _share_state(mesh, decision, replica)
    return decision


def _decide(
    states: list[MemberState], view: View, hosts: list[list[int]], is_shared: bool
) -> SyncDecision:
    for member, state in zip(view.members, states, strict=True):
        _require_same_call(view.members[0].slot, states[0], member.slot, state)
    versions = [state.version for state in states]
    newest = max((version for version in versions if version is not None), default=None)
    source = versions.index(newest)
    behind = [r for r, v in enumerate(versions) if r != source and (not v or v != newest)]
    admitted, overtaken = list(range(len(states))), []
    inside = [rank for rank, state in enumerate(states) if state.exchange is not None]
    if inside:
        reached = {r: (s.version, s.exchange or 0) for r, s in enumerate(states) if s.version}
        front = max(reached.values())
        overtaken = [rank for rank in inside if reached[rank] < front]
        admitted = sorted(overtaken + [rank for rank in reached if reached[rank] == front])
        behind = []
    # Loading for the sake of even shares is wasted if more workers are about to join.
    more_will_join = len(view.slots) > len(admitted)
    # Neighbours get adjacent partitions, so that a host has whole subtrees to send.
    host_of = {rank: host for host, ranks in enumerate(hosts) for rank in ranks}
    places = sorted(range(len(admitted)), key=lambda place: host_of[admitted[place]])
    loaded = [states[admitted[place]].loaded for place in places]
    count = states[0].signature.partitions
    owners = [places[at] for at in assign(count, loaded, avoid_loads=more_will_join)]
    return SyncDecision(source, behind, admitted, overtaken, owners, bool(inside), is_shared)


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
        "All workers must make the same calls in the same order, and have the same data."
    )


def _share_state(mesh: Mesh, decision: SyncDecision, replica: Replica) -> None:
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
