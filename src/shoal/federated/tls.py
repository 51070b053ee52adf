"""Loading mutual TLS credentials, for the federated server and its parties.

The files are checked here, because gRPC would report a bad one as a bad port or an absent server.
"""

import ssl
import time
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import grpc

from shoal.errors import InvalidArgument

File = str | PathLike[str]


class _Pems(NamedTuple):
    """The contents of the certificate, key and CA files of one end of a connection."""

    cert: bytes
    key: bytes
    authorities: bytes
    expiries: list[str]  # of the authorities


def server_credentials(
    cert: File | None, key: File | None, client_ca: File | None, insecure: bool
) -> grpc.ServerCredentials | None:
    pems = _read({"--cert": cert, "--key": key, "--client-ca": client_ca}, "--insecure", insecure)
    if pems is None:
        return None
    if pems.expiries and max(map(ssl.cert_time_to_seconds, pems.expiries)) < time.time():
        # XGBoost's own clients would wait for ever, with no error.
        raise InvalidArgument(
            f"--client-ca {client_ca} expired on {pems.expiries[0]}. Make new certificates."
        )
    own = [(pems.key, pems.cert)]
    return grpc.ssl_server_credentials(own, pems.authorities, require_client_auth=True)


def party_credentials(
    cert: File | None, key: File | None, server_ca: File | None, insecure: bool
) -> grpc.ChannelCredentials | None:
    pems = _read({"cert": cert, "key": key, "server_ca": server_ca}, "insecure=True", insecure)
    return pems and grpc.ssl_channel_credentials(pems.authorities, pems.key, pems.cert)


def _read(files: dict[str, File | None], insecure_option: str, insecure: bool) -> _Pems | None:
    """Check and read the certificate, key and CA files, or return None if `insecure` is set.

    No error shows an argument's value, which may be a pasted key.
    """
    cert_name, key_name, ca_name = files
    cert, key, ca = files.values()
    missing = [name for name, file in files.items() if file is None]
    if insecure:
        if len(missing) < len(files):
            raise InvalidArgument(f"give either {insecure_option} or the TLS files, not both.")
        return None
    if cert is None or key is None or ca is None:
        raise InvalidArgument(
            f"mutual TLS needs {cert_name}, {key_name} and {ca_name}; missing: "
            f"{', '.join(missing)}. `shoal federated certs` makes the files. To do without TLS, "
            f"give only {insecure_option}."
        )
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        trial.load_cert_chain(cert, key, password="")
    except (OSError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"cannot use {cert_name} with {key_name}: {error}. Give the paths of a PEM "
            "certificate and of its own key, without a passphrase."
        ) from None
    try:
        trial.load_verify_locations(ca)
    except (OSError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"cannot use {ca_name}: {error}. Give the path of the PEM certificates that the other "
            "end's are signed by."
        ) from None
    expiries = [str(authority["notAfter"]) for authority in trial.get_ca_certs()]
    return _Pems(Path(cert).read_bytes(), Path(key).read_bytes(), Path(ca).read_bytes(), expiries)
