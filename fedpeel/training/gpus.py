"""The machine's NVIDIA GPUs as the driver reports them, and why torch may be unable to use them."""

import os
import shutil
import subprocess
import warnings
from typing import NamedTuple

import torch

from fedpeel.errors import describe

_QUERY = ("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
_SECONDS = 20


class Driver(NamedTuple):
    """What `nvidia-smi` reports."""

    version: str = ""
    gpus: tuple[str, ...] = ()
    """The names of the GPUs."""
    error: str = ""
    """What `nvidia-smi` said, if it failed."""


def driver() -> Driver | None:
    """Return what `nvidia-smi` reports, or None if no NVIDIA driver is installed."""
    if not shutil.which(_QUERY[0]):
        return None
    try:
        answer = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Driver(error=describe(error))
    rows = [line.rpartition(", ") for line in answer.stdout.splitlines()]
    if answer.returncode or not rows:
        return Driver(error=" ".join((answer.stdout + answer.stderr).split())[:200] or "no answer")
    return Driver(rows[0][2], tuple(name for name, _, _ in rows))


def are_hidden() -> bool:
    """Return whether CUDA_VISIBLE_DEVICES hides every GPU on purpose."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def why_unusable() -> str:
    """Return why torch cannot use this machine's GPU, and the cure.

    The text is empty if torch can use the GPU, if there is none, or if it is hidden on purpose.
    """
    if torch.cuda.is_available() or are_hidden() or (found := driver()) is None:
        return ""
    if found.error:
        return f"The NVIDIA driver does not work ({found.error}). Restart, or install it again."
    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} was built without CUDA, so it cannot use the "
            f"{found.gpus[0]}. Install a CUDA build: https://pytorch.org/get-started"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        if "too old" not in str(error):
            return f"torch cannot start CUDA on the {found.gpus[0]} ({describe(error)[:200]})."
    return (
        f"The NVIDIA driver {found.version} is too old for torch {torch.__version__}, which needs "
        f"CUDA {torch.version.cuda}. Update the driver, or install a torch for an older CUDA."
    )
