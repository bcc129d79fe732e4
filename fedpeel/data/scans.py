"""Reads DICOM and NIfTI scans as floats in their own units. Only their voxels are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedpeel.data.medical import dicom, nifti
from fedpeel.data.medical.libraries import library, reading
from fedpeel.data.preparation import Window
from fedpeel.errors import InputError

NIFTI = (".nii.gz", ".nii")
SUFFIXES = (*NIFTI, ".dcm", ".dicom", ".ima")
FIRST_CHANNEL = "_0000"
_MOST_VOLUME_SIDE = 512
_USUAL_DEVIATIONS = (0.02, 3.0)

Scan = Path | tuple[Path, ...] | NDArray[Any]
"""A file, the slices of a DICOM series, a NIfTI file for each channel, or a channel's array."""


@dataclass(frozen=True)
class Format:
    """The size, channels and scaling that all scans of a data set are brought to."""

    size: int
    channels: int | None
    window: Window

    def decode(self, scan: Scan, name: str) -> NDArray[np.float32]:
        """Return the scaled scan with its channels first, and `size` voxels along each side."""
        values = read(scan, name)
        if values.ndim > 3 and self.size > _MOST_VOLUME_SIDE:
            raise InputError(
                f"{name} is a volume, so data.size may be {_MOST_VOLUME_SIDE} at most.",
                code="data.too-large",
            )
        if self.channels == 1 and len(values) == 3:
            values = values.mean(0, keepdims=True)
        values = _resized(_scaled(values, self.window), self.size)
        return values.repeat(3, 0) if self.channels == 3 and len(values) == 1 else values

    def suits(self, decoded: Sequence[NDArray[Any]]) -> bool:
        """Return whether these decoded scans vary about as much as a network's inputs should."""
        low, high = _USUAL_DEVIATIONS
        return self.window != "thousandths" or low <= np.std(decoded) <= high


def suffix_of(file: Path) -> str:
    """Return a scan's suffix, such as `.nii.gz`, or an empty string for any other file."""
    return next(filter(file.name.lower().endswith, SUFFIXES), "")


def stem(file: Path) -> str:
    return file.name[: -len(suffix_of(file))] if suffix_of(file) else file.stem


def channels_of(file: Path) -> tuple[Path, ...]:
    """Return a NIfTI file with its further channels, if it is named as nnU-Net's `case_0000`."""
    files, case = [file], stem(file).removesuffix(FIRST_CHANNEL)
    while suffix_of(file) in NIFTI and case != stem(file):
        if not (found := file.with_name(f"{case}_{len(files):04}{suffix_of(file)}")).is_file():
            break
        files.append(found)
    return tuple(files)


def is_scan(file: Path) -> bool:
    """Return whether a file is a scan, by its suffix or else by DICOM's marker.

    Scanners often write DICOM files with no suffix, or with a number as the suffix.
    """
    if suffix_of(file) or file.suffix[1:2].isalpha() or file.name == "DICOMDIR":
        return bool(suffix_of(file))
    try:
        with file.open("rb") as content:
            return content.read(132)[128:] == b"DICM"
    except (OSError, ValueError):  # reported if the file is read later
        return False


def read(scan: Scan, name: str) -> NDArray[np.float32]:
    """Return a scan in its own units, with channels first.

    A volume's axes run to the patient's right, front and head.
    """
    if isinstance(scan, np.ndarray):
        return np.asarray(scan, np.float32)[None]
    with reading(name):
        if isinstance(scan, tuple) and suffix_of(scan[0]) in NIFTI:
            values: NDArray[np.float32] = np.concatenate(list(map(nifti.read, scan)))
        elif isinstance(scan, tuple):
            values = dicom.series(scan)
        elif suffix_of(scan) in NIFTI:
            values = nifti.read(scan)
        else:
            values = dicom.pixels_of(library("pydicom").dcmread(scan))
    if not values.size:
        raise InputError(f"{name} holds no image. Replace or remove it.", code="data.empty")
    return np.nan_to_num(values, copy=False, posinf=0, neginf=0)


def _scaled(values: NDArray[np.float32], window: Window) -> NDArray[Any]:
    if window == "thousandths":
        return values / 1000
    if window == "standardise":
        return np.stack([(each - each.mean()) / (each.std() or 1) for each in values])
    low, high = window
    return np.asarray((values.clip(low, high) - low) * (2 / (high - low)) - 1)


def _resized(values: NDArray[Any], size: int) -> NDArray[np.float32]:
    """Return the values resized along each side in turn, with the filter that pictures get."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, np.float32))
    for _ in range(tensor.ndim - 1):
        *others, side = tensor.shape
        rows = tensor.reshape(1, 1, -1, side)
        rows = torch.nn.functional.interpolate(
            rows, (rows.shape[2], size), mode="bilinear", antialias=True
        )
        tensor = rows.reshape(*others, size).movedim(-1, 1)
    return np.ascontiguousarray(tensor.numpy())
