"""The certificates with which Ray's processes encrypt their calls, each of which has its token."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from shoal.protocol.joining import RayCredentials

# An authority is dropped with its head, so dates would only let a wrong clock keep a node out.
_VALID_FROM, _VALID_UNTIL = datetime(2000, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
_AUTHORITY = x509.Name.from_rfc4514_string("CN=shoal authority")
_NODE = x509.Name.from_rfc4514_string("CN=shoal node")


def new_authority() -> str:
    """Return a new certificate authority, as the PEM of its key and its certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    return _pem(key) + _sign(_AUTHORITY, key, key, x509.BasicConstraints(ca=True, path_length=0))


def issue(authority: str, token: str, addresses: Iterable[str]) -> RayCredentials:
    """Return the credentials of the machine that has these IP addresses."""
    signer = serialization.load_pem_private_key(authority.encode(), None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    root = x509.load_pem_x509_certificate(authority.encode())
    key = ec.generate_private_key(ec.SECP256R1())
    names = [x509.IPAddress(ipaddress.ip_address(each)) for each in {*addresses, "127.0.0.1"}]
    alternatives = x509.SubjectAlternativeName([*names, x509.DNSName("localhost")])
    trusted = root.public_bytes(serialization.Encoding.PEM).decode()
    return RayCredentials(token, trusted, _sign(_NODE, key, signer, alternatives), _pem(key))


def _sign(
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
) -> str:
    builder = x509.CertificateBuilder(
        _AUTHORITY, subject, key.public_key(), x509.random_serial_number()
    )
    builder = builder.not_valid_before(_VALID_FROM).not_valid_after(_VALID_UNTIL)
    certificate = builder.add_extension(extension, critical=False).sign(signer, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def _pem(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()
