"""The controller's side of `shoal up --ray new`: its Ray head, and the way in for machines."""

import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.controller.api.invitations import Invitations
from shoal.controller.service import Service
from shoal.controller.web.listening import ListenOptions
from shoal.engines.ray.managed.addresses import LOOPBACK, is_loopback, network_address
from shoal.engines.ray.managed.head import Head
from shoal.protocol.home import Home
from shoal.protocol.joining import fingerprint

logger = logging.getLogger(__name__)


class OwnRay:
    """A Ray head of shoal's own, its invitations, and how a machine that joins finds the API."""

    def __init__(self, home: Home, listening: ListenOptions, listener: socket.socket) -> None:
        public = listening.public
        is_safe = public is not None and (public.is_https or listening.insecure)
        proxy = (listening.public_url or "").rstrip("/") if is_safe else ""
        host = str(listener.getsockname()[0])
        if host in ("0.0.0.0", "::") or (proxy and is_loopback(host)):
            host = network_address()
        self.is_local = is_loopback(host)
        api = listening.for_jobs(listener, host)
        self.address = proxy or api.url
        self.fingerprint = _fingerprint(api.certificate)
        self.invitations = Invitations(Head.record_file(home).with_name("invitations.json"))
        # Every call between Ray's processes carries its token.
        has_tls = not self.is_local and (listening.cert is not None or not listening.insecure)
        self.head = Head.find_or_start(home, LOOPBACK if self.is_local else host, has_tls=has_tls)
        self.head.configure_driver()
        self.is_in_use = not self.head.is_new

    def note_use(self, service: Service) -> None:
        """Record, as the controller stops, whether workers or other machines need the head."""
        has_workers = any(job.holding for job in service.committer.cluster.jobs.values())
        nodes = service.node_tracker.nodes
        has_machines = any(nodes[name].is_declared for name in nodes.keys() - {self.head.name})
        self.is_in_use = has_workers or has_machines


@contextmanager
def own_ray(home: Home, listening: ListenOptions, listener: socket.socket) -> Iterator[OwnRay]:
    """Find or start the head, and stop it after the block unless it is in use."""
    own = OwnRay(home, listening, listener)
    try:
        yield own
    finally:
        if own.is_in_use:
            logger.info(
                "Ray's head stays for the next `shoal up`. It ends by itself a minute or two after "
                "its last worker, or at once with `kill %d`.",
                own.head.pid,
            )
        else:
            own.head.stop()


def _fingerprint(chain: str) -> str:
    first, end, _ = chain.partition("-----END CERTIFICATE-----")
    return fingerprint(ssl.PEM_cert_to_DER_cert(first + end)) if end else ""
