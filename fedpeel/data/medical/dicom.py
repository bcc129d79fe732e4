"""Reads DICOM files and series."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.medical.libraries import (
    MissingExtraError,
    library,
    reading,
    require_small,
    upright,
)
from fedpeel.errors import InputError

_FEWEST_PATIENTS = 10


def patients(files: Sequence[Path]) -> list[str] | None:
    """Return each DICOM file's patient, if there are several and some have several files."""
    found, read = [], library("pydicom").dcmread
    for file in files:
        try:
            with reading(str(file)):
                name = read(file, specific_tags=["PatientID"]).get("PatientID")
        except InputError:  # it is reported, or skipped, when the file is decoded
            name = None
        found.append(str(name or file))
    return found if _FEWEST_PATIENTS <= len(set(found)) < len(found) else None


def pixels_of(dataset: Any) -> NDArray[np.float32]:
    """Return the rescaled pixels of one DICOM file, with channels first."""
    pixels = library("pydicom.pixels")
    if "Rows" not in dataset or not ("PixelData" in dataset or "FloatPixelData" in dataset):
        raise ValueError("it has no pixels")
    colours = int(dataset.get("SamplesPerPixel", 1))
    require_small(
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


def series(files: Sequence[Path]) -> NDArray[np.float32]:
    """Return the slices of one DICOM series as a volume, ordered by their positions."""
    read = library("pydicom").dcmread
    headers = [read(file, stop_before_pixels=True) for file in files]
    if len({each.get("SeriesInstanceUID") for each in headers}) > 1:
        raise ValueError("it holds more than one series, each of which needs a folder")
    if not all(
        "ImagePositionPatient" in each and "ImageOrientationPatient" in each for each in headers
    ):
        raise ValueError("a slice lacks its position")
    require_small(sum(each.Rows * each.Columns for each in headers))
    directions = np.array([each.ImageOrientationPatient for each in headers], float)
    if not np.allclose(directions, directions[0], atol=0.01):
        raise ValueError("its slices are not parallel")
    across, down = directions[0].reshape(2, 3)
    normal = np.cross(across, down)
    heights = np.array([each.ImagePositionPatient for each in headers], float) @ normal
    if len(set(heights)) < len(files):
        raise ValueError("two slices have one position")
    values = np.stack([pixels_of(read(files[at])) for at in heights.argsort()])
    affine = np.eye(4)  # DICOM's axes run to the left and the back
    affine[:3, :3] = np.diag([-1, -1, 1]) @ np.column_stack([normal, down, across])
    return upright(values.transpose(0, 2, 3, 1), affine)
