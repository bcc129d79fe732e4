"""The choice of a GPU's kernels: whether they are deterministic, and whether they use TF32."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

_COMPLAINT = r"(.+?) (does not have a deterministic implementation|defaults to a non-deterministic)"


@contextmanager
def deterministic_kernels(strict: bool, note: Callable[[str], None]) -> Iterator[None]:
    """Within the block, use only kernels that give the same bits every time.

    If `strict`, an operation that has no such kernel raises. Otherwise the operation runs, and
    `note` gets a message. Attention has such a kernel, but torch chooses it only when strict.
    """
    cudnn, filling = torch.backends.cudnn, torch.utils.deterministic
    mode = torch.get_deterministic_debug_mode()
    timing = cudnn.benchmark
    fills = filling.fill_uninitialized_memory  # type: ignore[attr-defined]
    show = warnings.showwarning

    def show_or_note(message: Warning | str, *details: Any) -> None:
        if text := note_on(message):
            note(text)
        else:
            show(message, *details)

    # Unlike `use_deterministic_algorithms`, this does not import the compiler.
    torch.set_deterministic_debug_mode("error" if strict else "warn")
    cudnn.benchmark = filling.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("always", _COMPLAINT)
            warnings.showwarning = show_or_note  # type: ignore[assignment]
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        cudnn.benchmark, filling.fill_uninitialized_memory = timing, fills  # type: ignore[attr-defined]


def note_on(complaint: object) -> str:
    """Return a note for the user if torch says that an operation has no deterministic kernel."""
    if not (found := re.match(_COMPLAINT, str(complaint))):
        return ""
    return (
        f"{found[1]} has no deterministic kernel on this device, so the same seed may give "
        "other weights. deterministic=false silences this."
    )


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Within the block, allow or forbid TF32, which rounds the factors of a product to 10 bits.

    By default torch allows TF32 in convolutions.
    """
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # torch 2.9 added a second set of flags. It refuses to read the first set if they disagree.
    newer: list[Any] = [matmul, cudnn.conv, cudnn.rnn] if hasattr(cudnn, "conv") else []

    def set_flags(older: Sequence[bool], precisions: Sequence[str]) -> None:
        matmul.allow_tf32, cudnn.allow_tf32 = older
        for backend, precision in zip(newer, precisions, strict=True):
            backend.fp32_precision = precision

    precisions = [backend.fp32_precision for backend in newer]
    older = [each == "tf32" for each in precisions[:2]] or [matmul.allow_tf32, cudnn.allow_tf32]
    set_flags([allowed] * 2, ["tf32" if allowed else "ieee"] * len(newer))
    try:
        yield
    finally:
        set_flags(older, precisions)
