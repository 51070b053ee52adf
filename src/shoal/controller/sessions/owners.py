"""The controller's check, at submission, that a job could run under its owner's Unix account."""

import asyncio

from shoal.errors import JobRejected
from shoal.node.accounts import lookup


async def require_account(user: str, *, nodes_are_local: bool) -> None:
    """Raise JobRejected if it is known here that every node would refuse a job of `user`."""
    try:
        if nodes_are_local:
            lookup.require_root()
        await asyncio.to_thread(lookup.account_of, user)  # a directory server may be slow
    except JobRejected as error:
        # Other machines may have accounts that this one lacks.
        if nodes_are_local or not isinstance(error, lookup.NoAccount):
            raise JobRejected(f"{error}.") from None
