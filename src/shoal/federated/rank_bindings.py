"""Authorisation on the federated server: which ranks a party's TLS certificate may use."""

from collections.abc import Mapping
from typing import Any

import grpc

from shoal.errors import InvalidArgument
from shoal.federated.party_requests import Fault

Peer = Mapping[str, Any]  # lists of bytes, which gRPC read from a certificate that it verified

# A certificate with this URI among its alternative names, ending in a number, is for that rank.
RANK_URI = "shoal://federated/rank/"


class RankBindings:
    """The ties of ranks to certificates: by common name, by a URI in the certificate, or both."""

    def __init__(self, names: Mapping[int, str], parties: int) -> None:
        for rank, name in names.items():
            if rank not in range(parties):
                raise InvalidArgument(f"cannot tie rank {rank!r}: ranks are 0 to {parties - 1}.")
            if not isinstance(name, str) or not name:
                raise InvalidArgument(f"tie rank {rank} to a common name, not to {name!r}.")
        self._names = dict(names)
        self._parties = parties

    def is_outsider(self, peer: Peer) -> bool:
        """Return whether every rank is tied to a name other than that in the peer's certificate.

        Such a peer can connect when the CA also signs certificates for other purposes.
        """
        is_closed = len(self._names) == self._parties
        return is_closed and set(_texts(peer, "x509_common_name")).isdisjoint(self._names.values())

    def refusal(self, rank: int, peer: Peer) -> Fault | None:
        """Return why the peer's certificate may not use `rank`, or None if it may."""
        names = _texts(peer, "x509_common_name")
        uris = _texts(peer, "x509_subject_alternative_name")
        stated = [uri.removeprefix(RANK_URI) for uri in uris if uri.startswith(RANK_URI)]
        listed = [str(tied) for tied, name in self._names.items() if name in names]
        if own := next((own for own in (stated, listed) if own and str(rank) not in own), None):
            reason = f"it is for rank {own[0][:20]}"
        elif rank in self._names and not listed:
            reason = "that rank is tied to another certificate"
        elif self.is_outsider(peer):
            reason = "it is tied to no rank"
        else:
            return None
        holder = repr(names[0][:64]) if names else "a party"
        text = f"the certificate of {holder} may not claim rank {rank}: {reason}."
        return Fault(grpc.StatusCode.PERMISSION_DENIED, text)


def _texts(peer: Peer, key: str) -> list[str]:
    return [value.decode(errors="replace") for value in peer.get(key, ())]
