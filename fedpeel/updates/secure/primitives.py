"""The cryptography, all of it from `cryptography` and `pycryptodome`."""

import os
from collections.abc import Iterable, Mapping

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from numpy.typing import NDArray

from fedpeel.cipher import derived, keystream

SEED_BYTES = 16  # what Shamir's field holds, and as strong as X25519 is
_NONCE_BYTES = 12
SEALED_BYTES = _NONCE_BYTES + 2 * SEED_BYTES + 16
_CHUNK = 2**15  # entries, which stay in the processor's cache while every mask passes over them


def new_seed() -> bytes:
    return os.urandom(SEED_BYTES)


def public_key(seed: bytes) -> bytes:
    return _private_key(seed).public_key().public_bytes_raw()


def agreed(seed: bytes, other: bytes, purpose: str) -> bytes:
    """Return the key that is shared with the holder of the `other` public key."""
    return derived(_private_key(seed).exchange(X25519PublicKey.from_public_bytes(other)), purpose)


def sealed(key: bytes, text: bytes) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + ChaCha20Poly1305(key).encrypt(nonce, text, None)


def opened(key: bytes, box: bytes) -> bytes:
    return ChaCha20Poly1305(key).decrypt(box[:_NONCE_BYTES], box[_NONCE_BYTES:], None)


def shares_of(seed: bytes, needed: int, holders: int) -> list[bytes]:
    from Crypto.Protocol.SecretSharing import Shamir

    return [share for _, share in Shamir.split(needed, holders, seed, ssss=False)]


def recovered(shares: Mapping[int, bytes]) -> bytes:
    """Return the seed, from its shares by their holders' positions."""
    from Crypto.Protocol.SecretSharing import Shamir

    points = [(position + 1, share) for position, share in shares.items()]
    return bytes(Shamir.combine(points, ssss=False))


def add_masks(vector: NDArray[np.int64], masks: Iterable[tuple[bytes, int]]) -> None:
    """Add or subtract, as each sign says, the keystream of each key."""
    streams = [(keystream(key), np.add if sign > 0 else np.subtract) for key, sign in masks]
    zeros, buffer = memoryview(bytes(8 * _CHUNK)), bytearray(8 * _CHUNK)
    mask = np.frombuffer(buffer, "<i8")
    for start in range(0, len(vector), _CHUNK):
        part = vector[start : start + _CHUNK]
        for stream, apply in streams:
            stream.update_into(zeros[: part.nbytes], buffer)
            apply(part, mask[: len(part)], out=part)


def _private_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(derived(seed, "private key"))
