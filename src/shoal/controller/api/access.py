"""Authentication by token. `visibility.py` decides what a caller may read of a job."""

import getpass
import hashlib
import hmac
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from shoal.controller import job_tokens
from shoal.controller.storage.store import Store
from shoal.errors import Forbidden, InvalidArgument, NotFound, Unauthenticated
from shoal.lifecycle import Job
from shoal.protocol.api import UserStatus
from shoal.protocol.handshake import write_private
from shoal.protocol.home import Home
from shoal.util import clock

TICKET_LIFETIME = 30 * 86400
_USER_NAME = re.compile(r"\w[\w.@+-]{0,63}")


@dataclass(frozen=True)
class Caller:
    """The authenticated user who made a request."""

    name: str
    groups: tuple[str, ...] = ()
    is_admin: bool = False

    def require_admin(self, action: str) -> None:
        if not self.is_admin:
            raise Forbidden(f"only an admin may {action}, and {self.name} is not one.")


def local_admin() -> Caller:
    """Return the operating system user who runs the controller, as an admin."""
    try:
        return Caller(getpass.getuser(), is_admin=True)
    except (KeyError, OSError):  # a container's user need not be in /etc/passwd
        return Caller("user", is_admin=True)


class Tokens:
    """The users' access tokens, and the dashboard's sign-in tickets.

    The database stores only hashes of tokens. The local admin's token is not there, but in a file
    in the controller's home directory. Those of the unfinished `jobs` are derived.
    """

    def __init__(self, home: Home, store: Store, jobs: Mapping[str, Job]) -> None:
        self.groups: Mapping[str, tuple[str, ...]] = {}
        self.admins: frozenset[str] = frozenset()
        self._store, self._jobs = store, jobs
        self._secret = store.secret().encode()
        self._token_file = home.token
        if not (home.token.exists() and home.token.read_bytes().strip()):
            write_private(home.token, f"{_new_token()}\n".encode())
        self._local = _digest(home.token.read_text(errors="replace").strip())
        self._load()

    def identify(self, token: str | None) -> Caller:
        """Return the user that a token belongs to, or raise Unauthenticated."""
        if not token:
            raise Unauthenticated(
                "a token is needed. Set SHOAL_TOKEN to the one that an admin made for you with "
                "`shoal tokens add USER`."
            )
        if token.startswith(job_tokens.PREFIX):
            return self._owner_of_job(token)
        return self._caller_for(_digest(token))

    def ticket(self, token: str) -> str:
        """Return a signed, expiring cookie value that a browser keeps in place of the token.

        A ticket gives access to the dashboard only, and not to the API.
        """
        self.identify(token)
        if token.startswith(job_tokens.PREFIX):
            raise Unauthenticated("a job's token cannot sign in. Use your own.")
        payload = f"{_digest(token)}.{int(clock.now()) + TICKET_LIFETIME}"
        return f"{payload}.{self.sign(f'ticket {payload}')}"

    def identify_ticket(self, ticket: str) -> Caller:
        """Return the user that a dashboard cookie belongs to, or raise Unauthenticated."""
        payload, _, signature = ticket.rpartition(".")
        digest, _, expiry = payload.partition(".")
        is_authentic = hmac.compare_digest(
            signature.encode(), self.sign(f"ticket {payload}").encode()
        )
        if not is_authentic or int(expiry) < clock.now():
            raise Unauthenticated("the sign-in has expired. Sign in again.")
        return self._caller_for(digest)

    def sign(self, text: str) -> str:
        """Return the HMAC of `text` under the cluster's secret, for cookies and forms."""
        return hmac.new(self._secret, f"dashboard {text}".encode(), "sha256").hexdigest()

    def add(self, user: str, is_admin: bool) -> str:
        """Create a token for the user, and return it."""
        if not _USER_NAME.fullmatch(user):
            raise InvalidArgument(
                f"{user[:80]!r} is not a user name. Use up to 64 letters, digits and . _ @ + -"
            )
        token = _new_token()
        self._store.add_token(_digest(token), user, is_admin)
        self._load()
        return token

    def revoke(self, user: str) -> None:
        """Revoke all of the user's tokens."""
        if not any(name == user for _, name, _ in self._store.tokens()):
            if user == local_admin().name:
                raise InvalidArgument(
                    f"{user} has only the controller's own token. To replace that, delete "
                    f"{self._token_file} and restart the controller."
                )
            raise NotFound(f"{user!r} has no token. `shoal tokens list` shows who has.")
        self._store.revoke_tokens(user)
        self._load()

    def users(self) -> list[UserStatus]:
        rights: dict[str, list[bool]] = {}
        for name, is_admin in self._known.values():
            rights.setdefault(name, []).append(is_admin or name in self.admins)
        return [UserStatus(name, len(each), any(each)) for name, each in sorted(rights.items())]

    def _caller_for(self, digest: str) -> Caller:
        if (known := self._known.get(digest)) is None:
            raise Unauthenticated(
                "the token is wrong or has been revoked. Check SHOAL_TOKEN, or ask an admin for "
                "another."
            )
        name, is_admin = known
        return Caller(name, self.groups.get(name, ()), is_admin or name in self.admins)

    def _owner_of_job(self, token: str) -> Caller:
        """Return the owner of the running job whose token this is, never as an admin."""
        job = self._jobs.get(job_tokens.job_named_by(token))
        if not (job and job.holding and job.spec.has_token) or not hmac.compare_digest(
            _digest(token), _digest(job_tokens.token_of(job, self._secret.decode()))
        ):
            raise Unauthenticated(
                "SHOAL_TOKEN is the token of a job's run that is over. Set it to your own."
            )
        # Otherwise a job could keep a revoked user's access alive by submitting the next.
        if (owner := job.request.user) not in self._users:
            raise Unauthenticated(f"{owner}'s tokens have been revoked. Ask an admin for another.")
        return Caller(owner, self.groups.get(owner, ()))

    def _load(self) -> None:
        self._known = {digest: (name, bool(admin)) for digest, name, admin in self._store.tokens()}
        self._known[self._local] = local_admin().name, True
        self._users = {name for name, _ in self._known.values()}


def _new_token() -> str:
    return f"shoal_{secrets.token_urlsafe(32)}"


def _digest(token: str) -> str:
    # A token is 256 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(token.encode()).hexdigest()
