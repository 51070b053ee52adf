"""The invitations with which machines join a cluster, and the file that keeps them."""

import secrets
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from shoal.errors import Forbidden, InvalidArgument, NotFound, Unauthenticated, Unavailable
from shoal.protocol.codec import decode, encode
from shoal.protocol.handshake import write_private
from shoal.protocol.joining import SECRET_PREFIX, Invitation, Machine, Versions, digest
from shoal.util.durability import sync

LONGEST_LIFETIME = 365 * 86400.0
MAX_MACHINES = 10_000  # for one invitation
_FORMAT = 1
_KEPT_UNUSED = 30 * 86400.0  # for this long after its end, an unused invitation is listed
_ASK_AGAIN = "Ask an admin for the line that `shoal nodes invite` prints."


class _Record(Struct, frozen=True):
    digest: str = field(name="digest")
    created_by: str = field(name="created_by")
    expires: float = field(name="expires")
    is_revoked: bool = field(name="revoked", default=False)
    # The names of the nodes that joined, by the digests of their machines' keys.
    nodes: dict[str, str] = field(name="nodes", default_factory=dict)

    @property
    def id(self) -> str:
        return self.digest[:8]


class _File(Struct):
    format: int = field(name="format")
    invitations: list[_Record] = field(name="invitations", default_factory=list)


class Invitations:
    """The cluster's invitations. Only digests of their secrets are stored.

    Any number of machines may use one until it expires. Those that did may come back with it
    after that, as when they reboot, until it is revoked.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._records = {record.digest: record for record in _read(path)}

    def create(self, user: str, lifetime: float, now: float) -> tuple[str, Invitation]:
        """Make an invitation, and return its secret too."""
        if not 0 < lifetime <= LONGEST_LIFETIME:
            raise InvalidArgument("an invitation must last for more than 0s, and at most 365d.")
        secret = SECRET_PREFIX + secrets.token_urlsafe(32)
        record = _Record(digest(secret), user, now + lifetime)
        self._store(record, now)
        return secret, _shown(record, now)

    def listed(self, now: float) -> list[Invitation]:
        return [_shown(record, now) for record in self._records.values()]

    def revoke(self, name: str, now: float) -> None:
        """Revoke the invitation with this id, which is the start of its secret's digest."""
        for record in self._records.values():
            if record.id == name:
                return self._store(replace(record, is_revoked=True), now)
        raise NotFound(f"there is no invitation {name[:80]!r}. See `shoal nodes invitations`.")

    def require_known(self, secret: str) -> None:
        self._find(secret)

    def check(self, secret: str, machine: Machine, now: float) -> None:
        """Raise Unauthenticated unless this machine may join with this secret."""
        record = self._find(secret)
        if record.is_revoked:
            raise Unauthenticated(f"the invitation has been revoked. {_ASK_AGAIN}")
        if digest(machine.key) not in record.nodes:
            if now >= record.expires:
                raise Unauthenticated(f"the invitation has expired. {_ASK_AGAIN}")
            if len(record.nodes) >= MAX_MACHINES:
                raise Unauthenticated(f"{MAX_MACHINES} machines have used this line. {_ASK_AGAIN}")

    def note_join(self, secret: str, machine: Machine, now: float) -> None:
        record, key = self._find(secret), digest(machine.key)
        if record.nodes.get(key) != machine.node:
            self._store(replace(record, nodes=record.nodes | {key: machine.node}), now)

    def node_of(self, secret: str, machine: Machine) -> str:
        """Return the node of a machine that has joined, even if its invitation has ended since."""
        if (node := self._find(secret).nodes.get(digest(machine.key))) is None:
            raise Unauthenticated("this machine has not joined with that invitation.")
        return node

    def _find(self, secret: str) -> _Record:
        if (record := self._records.get(digest(secret))) is None:
            raise Unauthenticated(f"this cluster has no such invitation. {_ASK_AGAIN}")
        return record

    def _store(self, changed: _Record, now: float) -> None:
        records = {
            key: record
            for key, record in (self._records | {changed.digest: changed}).items()
            if record.nodes or now < record.expires + _KEPT_UNUSED
        }
        draft = self._path.with_suffix(".new")
        try:
            write_private(draft, encode(_File(_FORMAT, list(records.values()))))
            sync(draft)
            draft.replace(self._path)
            sync(self._path.parent)
        except OSError as error:
            raise Unavailable(f"cannot write {self._path}: {error.strerror}.") from None
        self._records = records


def check_versions(cluster: Versions, machine: Versions) -> None:
    """Raise Forbidden, with the remedy, unless a machine has the cluster's versions."""
    differences = [
        (f"{name} {has[:40]}", f"{name} {needed}", remedy)
        for name, has, needed, remedy in [
            ("Python", machine.python, cluster.python, "make its environment with that Python"),
            ("shoal", machine.shoal, cluster.shoal, "install that release of shoal"),
            ("Ray", machine.ray, cluster.ray, f"run `pip install ray=={cluster.ray}`"),
        ]
        if has != needed
    ]
    if differences:
        found, wanted, remedies = (" and ".join(each) for each in zip(*differences, strict=True))
        raise Forbidden(
            f"this machine has {found}, and the cluster has {wanted}. On this machine, "
            f"{remedies}, then join again."
        )


def _shown(record: _Record, now: float) -> Invitation:
    state = "revoked" if record.is_revoked else "open" if now < record.expires else "expired"
    nodes = sorted(record.nodes.values())
    return Invitation(record.id, state, record.created_by, record.expires, nodes)


def _read(path: Path) -> list[_Record]:
    try:
        stored = decode(path.read_bytes(), _File)
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise Unavailable(
            f"{path} is damaged: {error}. Restore it, or delete it and invite the machines again."
        ) from None
    if stored.format > _FORMAT:
        raise Unavailable(f"{path} was written by a later release. Upgrade shoal.")
    return stored.invitations
