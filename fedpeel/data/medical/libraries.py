"""What reading DICOM and NIfTI have in common: the libraries, their errors, and orientation."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.errors import InputError, describe

MAX_VOXELS = 300_000_000


def upright(values: NDArray[Any], affine: NDArray[Any]) -> NDArray[np.float32]:
    """Return an array of three sides and channels as `read` does, without one-voxel sides."""
    turned = library("nibabel").apply_orientation(values, orientation(affine))
    sides = [side for side in turned.shape[:3] if side != 1]
    return np.asarray(np.moveaxis(turned, -1, 0).reshape(-1, *sides))


def orientation(affine: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(library("nibabel").io_orientation(affine))


def require_small(voxels: int) -> None:
    if voxels > MAX_VOXELS:
        raise _TooLargeError(f"it has more than the limit of {MAX_VOXELS:,} voxels")


class _TooLargeError(ValueError):
    """A scan's header declares more voxels than are read."""


class MissingExtraError(InputError):
    """A library is missing. No file is at fault, so `data.broken=skip` does not skip it."""


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise MissingExtraError(
            'DICOM and NIfTI files need the `medical` extra: pip install ".[medical]" in a clone.',
            code="data.missing-extra",
        ) from None


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn any failure of a decoder into an `InputError` that names the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except _TooLargeError as error:
        raise InputError(
            f"Could not read {name}: {error}. Replace or remove it.", code="data.too-large"
        ) from None
    except Exception as error:  # each decoder fails in its own way
        reason = describe(error).removeprefix("ValueError: ").rstrip(".")
        raise InputError(
            f"Could not read {name}: {reason:.300}. Replace or remove it.", code="data.damaged-file"
        ) from None
