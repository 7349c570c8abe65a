"""A certificate authority for one use. Its key is never stored, so it can sign nothing more."""

import ipaddress
import re
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from snapreg_server.errors import SetupError

DAYS = 820  # macOS refuses a server certificate that lasts over 825

_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


def issue(hosts: Iterable[str]) -> dict[str, bytes]:
    """PEM files by name: the authority's certificate, and a server's and a client's with keys."""
    names = x509.SubjectAlternativeName(dict.fromkeys(map(_host_name, hosts)))
    signer = ec.generate_private_key(ec.SECP256R1())
    issuer = f"snapreg authority {secrets.token_hex(4)}"
    now = datetime.now(UTC)

    def certificate(
        subject: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=_common_name(issuer),
            subject_name=_common_name(subject),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),  # another machine's clock may be behind
            not_valid_after=now + timedelta(days=DAYS),
        ).add_extension(x509.BasicConstraints(ca=key is signer, path_length=None), critical=True)
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(signer, SHA256()).public_bytes(Encoding.PEM)

    files = {"ca.pem": certificate(issuer, signer, _SIGNS_CERTIFICATES)}
    sides: dict[str, list[x509.ExtensionType]] = {
        "server": [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), names],
        "client": [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])],
    }
    for side, extensions in sides.items():
        key = ec.generate_private_key(ec.SECP256R1())
        files[f"{side}.pem"] = certificate(f"snapreg {side}", key, *extensions)
        files[f"{side}.key"] = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return files


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if re.fullmatch(r"(\*\.)?[\w-]+(\.[\w-]+)*", host, re.ASCII):
            return x509.DNSName(host.lower())
    raise SetupError(f"{host!r} is not a host name or an IP address; give it without a port")
