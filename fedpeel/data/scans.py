"""Reads DICOM and NIfTI scans as floats in their own units. Only their voxels are kept."""

import importlib
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedpeel.data.preparation import Window
from fedpeel.errors import InputError, describe

NIFTI = (".nii.gz", ".nii")
SUFFIXES = (*NIFTI, ".dcm", ".dicom", ".ima")
FIRST_CHANNEL = "_0000"
MAX_VOXELS = 300_000_000
_MOST_VOLUME_SIDE = 512
_FEWEST_PATIENTS = 10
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
    with _reading(name):
        if isinstance(scan, tuple) and suffix_of(scan[0]) in NIFTI:
            values: NDArray[np.float32] = np.concatenate(list(map(_nifti, scan)))
        elif isinstance(scan, tuple):
            values = _series(scan)
        elif suffix_of(scan) in NIFTI:
            values = _nifti(scan)
        else:
            values = _dicom(_library("pydicom").dcmread(scan))
    if not values.size:
        raise InputError(f"{name} holds no image. Replace or remove it.", code="data.empty")
    return np.nan_to_num(values, copy=False, posinf=0, neginf=0)


def patients(files: Sequence[Path]) -> list[str] | None:
    """Return each DICOM file's patient, if there are several and some have several files."""
    if any(suffix_of(file) in NIFTI for file in files):
        return None
    found, read = [], _library("pydicom").dcmread
    for file in files:
        try:
            with _reading(str(file)):
                name = read(file, specific_tags=["PatientID"]).get("PatientID")
        except InputError:  # it is reported, or skipped, when the file is decoded
            name = None
        found.append(str(name or file))
    return found if _FEWEST_PATIENTS <= len(set(found)) < len(found) else None


def nifti_geometry(file: Path) -> tuple[tuple[int, ...], NDArray[Any] | None]:
    """Return a NIfTI file's three sides as stored, and its affine if it has a real one."""
    with _reading(str(file)):
        image = _opened(file)
        has_none = np.allclose(image.affine, np.eye(4))
        has_none |= not (image.header["sform_code"] or image.header["qform_code"])
        return (*image.shape, 1)[:3], None if has_none else image.affine


def nifti_on_grid_of(file: Path, scan: Path) -> NDArray[np.float32]:
    """Return a NIfTI file as `read` does, but turned by the affine of another file."""
    with _reading(str(file)):
        return _nifti(file, _opened(scan).affine)


def nifti_sides(file: Path) -> tuple[int, ...]:
    """Return the sides that `read` gives for a NIfTI file, from its header alone."""
    with _reading(str(file)):
        image = _opened(file)
        sides = (*image.shape, 1)[:3]
        turned = [sides[at] for at in _orientation(image.affine)[:, 0].argsort()]
        return tuple(side for side in turned if side > 1)


def nifti_like(file: Path, mask: NDArray[Any]) -> bytes:
    """Return a .nii file that lays a mask of `nifti_sides` over the scan in `file`.

    Only the affine is copied, so no header field of the scan is passed on.
    """
    nibabel, image = _library("nibabel"), _opened(file)
    sides, own = (*image.shape, 1)[:3], _orientation(image.affine)
    whole = mask.reshape([sides[at] for at in own[:, 0].argsort()])
    back = nibabel.orientations.ornt_transform(_orientation(np.eye(4)), own)
    turned = nibabel.apply_orientation(whole, back)
    return bytes(nibabel.Nifti1Image(turned, image.affine, dtype=turned.dtype).to_bytes())


def _nifti(file: Path, affine: NDArray[Any] | None = None) -> NDArray[np.float32]:
    image = _opened(file)
    values = image.get_fdata(caching="unchanged", dtype=np.float32)
    return _upright(
        values.reshape(*(*image.shape, 1)[:3], -1), image.affine if affine is None else affine
    )


def _opened(file: Path) -> Any:
    image = _library("nibabel").load(file, mmap=False)
    if not hasattr(image, "affine"):
        raise ValueError("it holds a surface, not voxels")
    _require_small(math.prod(image.shape))
    return image


def _upright(values: NDArray[Any], affine: NDArray[Any]) -> NDArray[np.float32]:
    """Return an array of three sides and channels as `read` does, without one-voxel sides."""
    turned = _library("nibabel").apply_orientation(values, _orientation(affine))
    sides = [side for side in turned.shape[:3] if side != 1]
    return np.asarray(np.moveaxis(turned, -1, 0).reshape(-1, *sides))


def _orientation(affine: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(_library("nibabel").io_orientation(affine))


def _dicom(dataset: Any) -> NDArray[np.float32]:
    """Return the rescaled pixels of one DICOM file, with channels first."""
    pixels = _library("pydicom.pixels")
    if "Rows" not in dataset or not ("PixelData" in dataset or "FloatPixelData" in dataset):
        raise ValueError("it has no pixels")
    colours = int(dataset.get("SamplesPerPixel", 1))
    _require_small(
        dataset.Rows * dataset.Columns * int(dataset.get("NumberOfFrames") or 1) * colours
    )
    syntax = dataset.file_meta.TransferSyntaxUID
    if not pixels.get_decoder(syntax).is_available:
        raise MissingExtraError(
            f"{dataset.filename} is compressed as {syntax.name}, which needs a further decoder: "
            "pip install python-gdcm.",
            code="data.missing-extra",
        )
    stored = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":  # scaled to 8 bits, like RGB files
        coloured = pixels.apply_color_lut(stored, dataset)[..., :3]
        stored, colours = coloured / 256 ** (coloured.itemsize - 1), 3
    if colours > 1:
        return np.asarray(np.moveaxis(stored[_frame_order(dataset)], -1, 0), np.float32)
    if dataset.PhotometricInterpretation == "MONOCHROME1":  # the lowest value is white
        stored = (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - stored
    # An enhanced file has its rescaling in a group, for all frames or for each.
    groups = (dataset.get(f"{at}FunctionalGroupsSequence", ()) for at in ("Shared", "PerFrame"))
    scales = [
        own
        for group in groups
        for each in group
        for own in each.get("PixelValueTransformationSequence", ())
    ] or [dataset]
    frames = stored.reshape(len(scales), -1)
    rescaled = list(map(pixels.apply_modality_lut, frames, scales))
    return np.asarray(rescaled, np.float32).reshape(stored.shape)[None, _frame_order(dataset)]


def _frame_order(dataset: Any) -> NDArray[Any] | slice:
    """Return the frames of an enhanced file by position, if each has a position of its own."""
    frames = dataset.get("PerFrameFunctionalGroupsSequence", ())
    groups = [*dataset.get("SharedFunctionalGroupsSequence", ()), *frames]
    planes = [own for group in groups for own in group.get("PlaneOrientationSequence", ())]
    places = [own for frame in frames for own in frame.get("PlanePositionSequence", ())]
    if len(frames) < 2 or len(places) != len(frames) or not planes:
        return np.s_[:]
    normal = np.cross(*np.array(planes[0].ImageOrientationPatient, float).reshape(2, 3))
    heights = np.array([each.ImagePositionPatient for each in places], float) @ normal
    return np.asarray(heights.argsort()) if len(set(heights)) == len(frames) else np.s_[:]


def _series(files: Sequence[Path]) -> NDArray[np.float32]:
    """Return the slices of one DICOM series as a volume, ordered by their positions."""
    read = _library("pydicom").dcmread
    headers = [read(file, stop_before_pixels=True) for file in files]
    if len({each.get("SeriesInstanceUID") for each in headers}) > 1:
        raise ValueError("it holds more than one series, each of which needs a folder")
    if not all(
        "ImagePositionPatient" in each and "ImageOrientationPatient" in each for each in headers
    ):
        raise ValueError("a slice lacks its position")
    _require_small(sum(each.Rows * each.Columns for each in headers))
    directions = np.array([each.ImageOrientationPatient for each in headers], float)
    if not np.allclose(directions, directions[0], atol=0.01):
        raise ValueError("its slices are not parallel")
    across, down = directions[0].reshape(2, 3)
    normal = np.cross(across, down)
    heights = np.array([each.ImagePositionPatient for each in headers], float) @ normal
    if len(set(heights)) < len(files):
        raise ValueError("two slices have one position")
    values = np.stack([_dicom(read(files[at])) for at in heights.argsort()])
    affine = np.eye(4)  # DICOM's axes run to the left and the back
    affine[:3, :3] = np.diag([-1, -1, 1]) @ np.column_stack([normal, down, across])
    return _upright(values.transpose(0, 2, 3, 1), affine)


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


def _require_small(voxels: int) -> None:
    if voxels > MAX_VOXELS:
        raise _TooLargeError(f"it has more than the limit of {MAX_VOXELS:,} voxels")


class _TooLargeError(ValueError):
    """A scan's header declares more voxels than are read."""


class MissingExtraError(InputError):
    """A library is missing. No file is at fault, so `data.broken=skip` does not skip it."""


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise MissingExtraError(
            'DICOM and NIfTI files need the `medical` extra: pip install ".[medical]" in a clone.',
            code="data.missing-extra",
        ) from None


@contextmanager
def _reading(name: str) -> Iterator[None]:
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
