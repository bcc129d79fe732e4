"""ChaCha20's keystream (Bernstein, 2008) as tensor operations, so that a GPU can compute it."""

import torch
from torch import Tensor

from fedpeel.cipher import keystream
from fedpeel.errors import RunError


def keystream_on(device: torch.device, key: bytes, first: int, blocks: int) -> Tensor:
    """Return so many blocks from the `first` on, as 8 int64 words each.

    The last block is compared with that of `cryptography`, since privacy depends on it.
    """
    fixed = torch.frombuffer(bytearray(b"expand 32-byte k" + key), dtype=torch.int32).to(device)
    counters = torch.arange(first, first + blocks, device=device).view(torch.int32).view(-1, 2).T
    start = torch.cat([fixed[:, None].expand(-1, blocks), counters, torch.zeros_like(counters)])
    a, b, c, d = start.clone().view(4, 4, blocks)
    for turn in (-1, 1) * 10:  # the columns, then the diagonals
        for total, term, mixed, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            _rotate_left(mixed.bitwise_xor_(total.add_(term)), bits)
        b, c, d = b.roll(turn, 0), c.roll(2, 0), d.roll(-turn, 0)
    words = torch.cat([a, b, c, d]).add_(start).T.flatten().view(torch.int64)
    if words[-8:].cpu().numpy().tobytes() != keystream(key, first + blocks - 1).update(bytes(64)):
        raise RunError(
            f"{device} computes wrong noise for differential privacy. Use device=cpu.",
            code="device.wrong-noise",
        )
    return words


def _rotate_left(words: Tensor, bits: int) -> None:
    high = words.bitwise_right_shift(32 - bits).bitwise_and_(2**bits - 1)
    words.bitwise_left_shift_(bits).bitwise_or_(high)
