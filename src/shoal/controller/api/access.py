"""Authentication by token or Unix account. `visibility.py` decides what a caller may read."""

import getpass
import hashlib
import hmac
import os
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass

from shoal.controller import job_tokens
from shoal.controller.api.unix_accounts import find_account
from shoal.controller.storage.store import Store
from shoal.errors import Forbidden, InvalidArgument, NotFound, Unauthenticated
from shoal.lifecycle import Job
from shoal.protocol.api import UserStatus
from shoal.protocol.handshake import write_private
from shoal.protocol.home import Home
from shoal.util import clock

TICKET_LIFETIME = 30 * 86400
_CODE_LIFETIME = 600
_ACCOUNT = "account:"  # begins a ticket that names a Unix account in place of a token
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

    With `knows_accounts`, each Unix account of this machine is a user too, with its Unix groups.
    """

    def __init__(self, home: Home, store: Store, jobs: Mapping[str, Job]) -> None:
        self.groups: Mapping[str, tuple[str, ...]] = {}
        self.admins: frozenset[str] = frozenset()
        self.knows_accounts = False
        self._codes: dict[int, tuple[str, float]] = {}  # by uid: a digest, and when it expires
        self._store, self._jobs = store, jobs
        self._secret = store.secret().encode()
        self._token_file = home.token
        if not (home.token.exists() and home.token.read_bytes().strip()):
            write_private(home.token, f"{_new_token()}\n".encode())
        self._local = _digest(home.token.read_text(errors="replace").strip())
        self._load()

    def identify(self, token: str | None, uid: int | None = None) -> Caller:
        """Return the user that a token belongs to, or raise Unauthenticated.

        Without a token it is the account with `uid`, which the kernel gave for the connection.
        """
        if not token and uid is not None:
            return self._account(uid)
        if not token:
            raise Unauthenticated(
                "a token is needed. Set SHOAL_TOKEN to the one that an admin made for you with "
                "`shoal tokens add USER`."
            )
        if token.startswith(job_tokens.PREFIX):
            return self._owner_of_job(token)
        return self._caller_for(_digest(token))

    def groups_of(self, user: str) -> tuple[str, ...]:
        """Return a user's groups: those in the config, and then those of their Unix account."""
        configured = self.groups.get(user, ())
        if self.knows_accounts and (account := find_account(user)):
            return tuple(dict.fromkeys(configured + account.groups))
        return configured

    def sign_in_code(self, uid: int) -> str:
        """Return a code that `ticket` takes once in place of a token. It replaces the last one."""
        code = secrets.token_hex(16)
        self._codes[uid] = _digest(code), time.monotonic() + _CODE_LIFETIME
        return code

    def ticket(self, token: str) -> str:
        """Return a signed, expiring cookie value that a browser keeps in place of the token.

        A ticket gives access to the dashboard only, and not to the API.
        """
        subject = _digest(token)
        if (uid := self._redeem(subject)) is not None:
            subject = self._subject_of(uid)
        else:
            self.identify(token)
        if token.startswith(job_tokens.PREFIX):
            raise Unauthenticated("a job's token cannot sign in. Use your own.")
        payload = f"{subject}.{int(clock.now()) + TICKET_LIFETIME}"
        return f"{payload}.{self.sign(f'ticket {payload}')}"

    def identify_ticket(self, ticket: str) -> Caller:
        """Return the user that a dashboard cookie belongs to, or raise Unauthenticated."""
        payload, _, signature = ticket.rpartition(".")
        subject, _, expiry = payload.partition(".")
        is_authentic = hmac.compare_digest(
            signature.encode(), self.sign(f"ticket {payload}").encode()
        )
        if not is_authentic or int(expiry) < clock.now():
            raise Unauthenticated("the sign-in has expired. Sign in again.")
        if self.knows_accounts and subject.startswith(_ACCOUNT):
            uid = int(subject.split(":")[1])
            if subject == self._subject_of(uid):
                return self._account(uid)
        return self._caller_for(subject)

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
            if self.knows_accounts and find_account(user):
                raise NotFound(
                    f"{user!r} has no token, and needs none on the controller's socket. To keep "
                    "them out, use the queues' `users`, or the mode of the socket's directory."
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
        return Caller(name, self.groups_of(name), is_admin or name in self.admins)

    def _account(self, uid: int) -> Caller:
        """Return a Unix account as a caller. The controller's own and root are admins."""
        if uid == os.geteuid():
            return self._caller_for(self._local)
        if (account := find_account(uid)) is None:
            raise Unauthenticated(
                f"your uid, {uid}, has no account on the controller's machine. Ask an admin for "
                "one, or for a token to set as SHOAL_TOKEN."
            )
        name = account.name
        return Caller(name, self.groups_of(name), uid == 0 or name in self.admins)

    def _subject_of(self, uid: int) -> str:
        # With the name, a ticket is of no use once its uid has gone to someone else.
        return f"{_ACCOUNT}{uid}:{_digest(self._account(uid).name)}"

    def _redeem(self, digest: str) -> int | None:
        """Use up the sign-in code with this digest, and return its uid if it was still good."""
        uid = next((uid for uid, (known, _) in self._codes.items() if known == digest), None)
        return uid if uid is not None and self._codes.pop(uid)[1] > time.monotonic() else None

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
        owner = job.request.user
        if owner not in self._users and not (self.knows_accounts and find_account(owner)):
            raise Unauthenticated(f"{owner}'s tokens have been revoked. Ask an admin for another.")
        return Caller(owner, self.groups_of(owner))

    def _load(self) -> None:
        self._known = {digest: (name, bool(admin)) for digest, name, admin in self._store.tokens()}
        self._known[self._local] = local_admin().name, True
        self._users = {name for name, _ in self._known.values()}


def _new_token() -> str:
    return f"shoal_{secrets.token_urlsafe(32)}"


def _digest(token: str) -> str:
    # A token is 256 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(token.encode()).hexdigest()
