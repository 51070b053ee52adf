"""Making a certificate authority, and a bundle of files for the server and for each party."""

import ipaddress
import re
import shutil
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from shoal.errors import InvalidArgument
from shoal.federated.rank_bindings import RANK_URI

_HOST_NAME = re.compile(r"(?=.{1,253}$)(\*\.)?[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_CLOCK_SKEW = timedelta(days=1)


class _KeyPair(NamedTuple):
    """A certificate and its private key."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey


def write_bundles(directory: Path, parties: int, hosts: Sequence[str], days: int) -> None:
    """Write certificates and keys for `ca`, `server` and `party-0` onwards into a new directory.

    All are written, or none. `hosts` are the names and addresses by which the parties will reach
    the server.
    """
    alternative_names = [_alternative_name(host) for host in hosts]
    if directory.exists() and not (directory.is_dir() and not any(directory.iterdir())):
        raise InvalidArgument(
            f"{directory} exists, and may hold keys in use. Name a new directory."
        )
    ca = _issue("shoal federated CA", None, days, [])
    serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    connects = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    pairs = {
        "ca": ca,
        "server": _issue(
            "server", ca, days, [serves, x509.SubjectAlternativeName(alternative_names)]
        ),
    }
    for rank in range(parties):
        tie = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(f"{RANK_URI}{rank}")])
        pairs[f"party-{rank}"] = _issue(f"party-{rank}", ca, days, [connects, tie])

    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        for name, pair in pairs.items():
            _write(directory / name, pair, ca)
    except BaseException:
        for name in pairs:
            shutil.rmtree(directory / name, ignore_errors=True)
        raise


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip().strip("[]")))
    except ValueError:
        name = host.strip().lower().removesuffix(".")
    if not _HOST_NAME.fullmatch(name):
        raise InvalidArgument(
            f"--host {host!r} is not a host name or an IP address. Write it like fed.example.org, "
            "in ASCII and without a scheme or a port."
        )
    return x509.DNSName(name)


def _issue(name: str, ca: _KeyPair | None, days: int, extras: list[x509.ExtensionType]) -> _KeyPair:
    """Create a key and a certificate signed by `ca`, or, without `ca`, a self-signed authority."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer, signer = (ca.certificate.subject, ca.key) if ca else (subject, key)
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=ca is None,
        crl_sign=ca is None,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(ca is None, None if ca else 0), critical=True)
        .add_extension(usage, critical=True)
    )
    for extension in [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        *extras,
    ]:
        builder = builder.add_extension(extension, critical=False)
    return _KeyPair(builder.sign(signer, hashes.SHA256()), key)


def _write(bundle: Path, pair: _KeyPair, ca: _KeyPair) -> None:
    pem = serialization.Encoding.PEM
    bundle.mkdir(mode=0o700)
    (bundle / "cert.pem").write_bytes(pair.certificate.public_bytes(pem))
    if pair is not ca:
        (bundle / "ca.pem").write_bytes(ca.certificate.public_bytes(pem))
    (bundle / "key.pem").touch(mode=0o600)
    (bundle / "key.pem").write_bytes(
        pair.key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
