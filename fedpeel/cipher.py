"""Keys and ChaCha20 keystreams, from which both privacy noise and masks are made."""

from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

KEY_BYTES = 32


def derived(secret: bytes, purpose: str) -> bytes:
    """Return a key for one purpose. It tells nothing of the secret or of other purposes' keys."""
    return HKDF(SHA256(), KEY_BYTES, None, f"fedpeel {purpose}".encode()).derive(secret)


def keystream(key: bytes, block: int = 0) -> CipherContext:
    """Return ChaCha20 from that block on. No key makes two streams, so the nonce can be 0."""
    return Cipher(algorithms.ChaCha20(key, block.to_bytes(16, "little")), None).encryptor()
