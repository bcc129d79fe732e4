"""A private certificate authority, and the P-384 keys by which Flower knows its nodes."""

import ipaddress
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedpeel.errors import InputError
from fedpeel.permissions import write_secret

PUBLIC_KEY = "site.key.pub"
_ISSUER = x509.Name.from_rfc4514_string("CN=fedpeel authority")
_OTHER_USES = (
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "encipher_only",
    "decipher_only",
)
_AUTHORITY_DAYS, _SERVER_DAYS, _RENEWAL_DAYS = 3650, 825, 90


class Authority:
    """The federation's certificate authority. Its key and certificate are made if missing."""

    def __init__(self, folder: Path) -> None:
        self._key, self._certificate = _key(folder / "ca.key"), folder / "ca.crt"
        if not self._certificate.exists():
            signing = x509.KeyUsage(
                **dict.fromkeys(_OTHER_USES, False), key_cert_sign=True, crl_sign=True
            )
            builder = _builder(_ISSUER, self._key, _AUTHORITY_DAYS)
            builder = builder.add_extension(x509.BasicConstraints(True, 0), critical=True)
            self._sign(builder.add_extension(signing, critical=True), self._certificate)

    def share(self, folder: Path) -> Path:
        """Copy the authority's certificate into `folder`, and return the copy's path."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "ca.crt").write_bytes(self._certificate.read_bytes())
        return folder / "ca.crt"

    def certify(self, folder: Path, hosts: Sequence[str]) -> bool:
        """Write a server certificate for `hosts` if one is needed, and return whether it was.

        The current certificate is kept if it has these hosts, is signed by this authority and is
        not about to expire. A new one also has all the hosts of the old one.
        """
        self.share(folder)
        own = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        path, names = folder / "server.crt", [_host(each) for each in dict.fromkeys(hosts)]
        if path.exists():
            old = x509.load_pem_x509_certificate(path.read_bytes())
            known = list(old.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
            names = [*known, *(name for name in names if name not in known)]
            lasts = old.not_valid_after_utc > datetime.now(UTC) + timedelta(_RENEWAL_DAYS)
            issuer = old.extensions.get_extension_for_class(x509.AuthorityKeyIdentifier).value
            if names == known and lasts and issuer == own:
                return False
        subject = x509.Name.from_rfc4514_string("CN=fedpeel server")
        builder = _builder(subject, _key(folder / "server.key"), _SERVER_DAYS)
        serving = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        for extension in (x509.SubjectAlternativeName(names), own, serving):
            builder = builder.add_extension(extension, critical=False)
        self._sign(builder, path)
        return True

    def _sign(self, builder: x509.CertificateBuilder, path: Path) -> None:
        path.write_bytes(builder.sign(self._key, hashes.SHA384()).public_bytes(Encoding.PEM))


def make_node_key(folder: Path) -> None:
    """Make the key by which Flower knows a site, unless the folder has one."""
    public = _key(folder / "site.key", PrivateFormat.OpenSSH).public_key()
    (folder / PUBLIC_KEY).write_bytes(public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))


def public_key(path: Path) -> bytes:
    """Return the OpenSSH public key in `path` as PEM, which is how the SuperLink holds it."""
    try:
        key = serialization.load_ssh_public_key(path.read_bytes().strip())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(
            f"{path} is not an ECDSA key. The site makes one with `fedpeel keys`.",
            code="federation.bad-credentials",
        )
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def _key(path: Path, form: PrivateFormat = PrivateFormat.PKCS8) -> ec.EllipticCurvePrivateKey:
    """Return the private key in `path`. A missing one is made, readable only by its owner."""
    if not path.exists():
        new = ec.generate_private_key(ec.SECP384R1())
        write_secret(path, new.private_bytes(Encoding.PEM, form, serialization.NoEncryption()))
    pem = form is PrivateFormat.PKCS8
    load = serialization.load_pem_private_key if pem else serialization.load_ssh_private_key
    try:
        key = load(path.read_bytes(), None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(
            f"{path} is not a key that fedpeel made. Restore it from a copy.",
            code="federation.bad-credentials",
        )
    return key


def _builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now, public = datetime.now(UTC), key.public_key()
    builder = x509.CertificateBuilder(
        _ISSUER,
        subject,
        public,
        x509.random_serial_number(),
        now - timedelta(1),
        now + timedelta(days),
    )
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)


def _host(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        if not (name.isascii() and re.sub("[-._]", "", name).isalnum()):
            raise InputError(
                f"hosts: `{name}` is not a host name or address. Leave out any scheme and port.",
                code="federation.bad-address",
            ) from None
        return x509.DNSName(name)
