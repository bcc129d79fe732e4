"""The same bits from the same seed on a GPU, whose fastest kernels add in any order."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_WARNING = r"(.+?) (does not have a deterministic implementation|defaults to a non-deterministic)"


@contextmanager
def deterministic_kernels(notes: list[str]) -> Iterator[None]:
    """An operation that has none still runs, and is named in `notes`."""
    cudnn, filling = torch.backends.cudnn, torch.utils.deterministic
    mode, timing = torch.get_deterministic_debug_mode(), cudnn.benchmark
    fills, show = filling.fill_uninitialized_memory, warnings.showwarning  # type: ignore[attr-defined]

    def note(message: Warning | str, *details: Any) -> None:
        if not (found := re.match(_WARNING, str(message))):
            return show(message, *details)
        text = (
            f"{found[1]} has no deterministic kernel on this device, so the same seed may give "
            "other weights. deterministic=false silences this."
        )
        return notes.extend([text] * (text not in notes))

    # Unlike `use_deterministic_algorithms`, this does not import the compiler.
    torch.set_deterministic_debug_mode(mode or "warn")
    cudnn.benchmark = filling.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("always", _WARNING)
            warnings.showwarning = note  # type: ignore[assignment]
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        cudnn.benchmark, filling.fill_uninitialized_memory = timing, fills  # type: ignore[attr-defined]
