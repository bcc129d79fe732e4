"""The key with which a site or an operator signs. It is made where it is used, and stays there."""

import base64
import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import StringConstraints, TypeAdapter, ValidationError

from fedpeel.cipher import KEY_BYTES, derived
from fedpeel.config.files import read_text
from fedpeel.errors import InputError
from fedpeel.permissions import write_secret

PRIVATE, PUBLIC = "identity.key", "identity.pub"
Public = Annotated[str, StringConstraints(strip_whitespace=True, pattern="^[A-Za-z0-9+/]{112}$")]
"""In base 64: an Ed25519 key, an X25519 key, and the SHA-1 of the password for the proxy."""


@dataclass(frozen=True)
class Identity:
    """One secret, from which a signing key, a key for masks and a password follow."""

    secret: bytes = field(repr=False)

    @classmethod
    def make(cls, folder: Path) -> Self:
        """Return the identity in `folder`, which is made if it is missing."""
        if not (folder / PRIVATE).exists():
            write_secret(folder / PRIVATE, os.urandom(KEY_BYTES).hex().encode() + b"\n")
        identity = cls.read(folder)
        (folder / PUBLIC).write_text(f"{identity.public}\n")
        return identity

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            secret = bytes.fromhex((folder / PRIVATE).read_text())
        except (OSError, ValueError):
            secret = b""
        if len(secret) != KEY_BYTES:
            raise InputError(
                f"{folder / PRIVATE} is missing or damaged. Restore it, or delete it and make a "
                "new one with `fedpeel keys`.",
                code="federation.no-identity",
            )
        return cls(secret)

    @property
    def public(self) -> str:
        keys = (key.public_key().public_bytes_raw() for key in (self._signing, self._agreeing))
        # nginx reads SHA-1 without help, and a password of 256 random bits cannot be guessed.
        hashed = hashlib.sha1(self.password.encode()).digest()
        return base64.b64encode(b"".join([*keys, hashed])).decode()

    @property
    def password(self) -> str:
        return derived(self.secret, "password").hex()

    def sign(self, *facts: object) -> str:
        return self._signing.sign(_as_bytes(facts)).hex()

    def shared_with(self, public: str) -> bytes:
        """Return the secret that only this identity and that one can compute."""
        other = base64.b64decode(public)[KEY_BYTES : 2 * KEY_BYTES]
        return self._agreeing.exchange(X25519PublicKey.from_public_bytes(other))

    @property
    def _signing(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(derived(self.secret, "signing"))

    @property
    def _agreeing(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(derived(self.secret, "agreeing"))


def read_public(path: Path) -> str:
    try:
        return TypeAdapter(Public).validate_python(read_text(path, 10_000))
    except ValidationError:
        raise InputError(
            f"{path} is not an {PUBLIC} that `fedpeel keys` made. Copy it again.",
            code="federation.bad-credentials",
        ) from None


def has_signed(public: str, signature: str, *facts: object) -> bool:
    key = Ed25519PublicKey.from_public_bytes(base64.b64decode(public)[:KEY_BYTES])
    try:
        key.verify(bytes.fromhex(signature), _as_bytes(facts))
    except (InvalidSignature, ValueError):
        return False
    return True


def fingerprint(content: object) -> str:
    """Return a hash that is short enough for people to read to each other."""
    return hashlib.sha256(_as_bytes(content)).hexdigest()[:32]


def password_line(public: str) -> str:
    """Return the line of nginx's password file that lets this identity through the proxy."""
    hashed = base64.b64encode(base64.b64decode(public)[2 * KEY_BYTES :]).decode()
    return f"{fingerprint(public)}:{{SHA}}{hashed}\n"


def _as_bytes(facts: object) -> bytes:
    return json.dumps(facts, sort_keys=True).encode()
