"""Reads each mask so that it lies on its image, and means the same in every file."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags

from fedpeel.data import images, masks, scans
from fedpeel.data.medical import nifti
from fedpeel.errors import InputError

_CURE = (
    "If each mask lies on its image's pixels as they are stored, set data.align=stored. If it lies "
    "as its own header says, set data.align=header."
)
_MOST_STRETCH = 1.1
_MOST_VOXELS_APART = 1.0


class _Header(NamedTuple):
    size: tuple[int, int]
    """The width and height as stored."""
    turn: int
    """The EXIF orientation, of which 1 is upright."""

    @property
    def aspect(self) -> float:
        width, height = self.size
        return height / width if self.turn > 4 else width / height


class AlignedMasks:
    """The masks of a folder, by the image that each belongs to."""

    def __init__(self, files: Mapping[Path, Path], align: str | None) -> None:
        self._files, self._align = files, align
        self.doubts: list[InputError] = []
        pictures = [mask for mask in files.values() if _is_picture(mask)]
        self._by_colour = _palettes_differ(pictures)
        self._as_stored = {image for image in files if self._lies_as_stored(image, files[image])}

    def of(self, image: Path) -> Path | NDArray[Any]:
        """Return an image's mask, as its file where `masks.decode` reads that rightly."""
        mask, as_stored = self._files[image], image in self._as_stored
        if _is_picture(mask) and (as_stored or self._by_colour):
            header = _header(image) if as_stored else None
            return masks.of_image(mask, self._by_colour, header.turn if header else None)
        return masks.of_scan(nifti.on_grid_of(mask, image)) if as_stored else mask

    def _lies_as_stored(self, image: Path, mask: Path) -> bool:
        if {scans.suffix_of(image), scans.suffix_of(mask)} <= set(scans.NIFTI):
            return self._has_scans_grid(image, mask)
        if self._align == "header" or not (_is_picture(image) and _is_picture(mask)):
            return False
        own, other = _header(image), _header(mask)
        if own is None or other is None or self._align == "stored":
            return self._align == "stored"
        if own.turn != 1 and other.turn == 1 and own.size == other.size:
            if own.aspect != other.aspect:
                return True
            self._doubt(f"{image} is turned by its EXIF header, and {mask} is not. {_CURE}")
        elif max(own.aspect / other.aspect, other.aspect / own.aspect) > _MOST_STRETCH:
            self._doubt(
                f"{mask} has other proportions than its image. If it has only been resized, set "
                "data.align=header."
            )
        return False

    def _has_scans_grid(self, image: Path, mask: Path) -> bool:
        (sides, own), (mask_sides, other) = map(nifti.geometry, (image, mask))
        lost_its_affine = self._align is None and other is None and own is not None
        if sides == mask_sides and (lost_its_affine or self._align == "stored"):
            return True
        if (upright := nifti.sides(image)) != nifti.sides(mask):
            raise InputError(
                f"{mask} is {nifti.sides(mask)}, but its image is {upright}. Resample it to that.",
                code="data.bad-targets",
            )
        if self._align is None and own is not None and other is not None:
            gaps = np.abs(_corners(own, sides)[:, None] - _corners(other, mask_sides)).max(2).min(1)
            if gaps.max() > _MOST_VOXELS_APART * np.abs(own[:3, :3]).max():
                self._doubt(f"By their affines, {mask} lies elsewhere than its image. {_CURE}")
        return False

    def _doubt(self, message: str) -> None:
        if not self.doubts:
            self.doubts.append(InputError(message, code="data.ambiguous"))


def _corners(affine: NDArray[Any], sides: tuple[int, ...]) -> NDArray[Any]:
    """Return where the corner voxels of a volume lie in the scanner."""
    corners = np.array(list(product(*((0, side - 1) for side in sides), [1])))
    return np.asarray(corners @ affine[:3].T)


def _is_picture(file: Path) -> bool:
    return file.suffix.lower() in images.SUFFIXES


def _header(file: Path) -> _Header | None:
    with suppress(Exception), images.opened(file) as image:  # decoding reports a damaged file
        # Asking a PNG for a header that it lacks would decode it.
        has_exif = image.format != "PNG" or "exif" in image.info
        return _Header(
            image.size, image.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
        )
    return None


def _palettes_differ(files: list[Path]) -> bool:
    """Return whether an index stands for one colour in one file, and for another in another."""
    used = {pair for file in files for pair in _colours(file)}
    return len(used) > len({index for index, _ in used})


def _colours(file: Path) -> Iterator[tuple[int, tuple[int, ...]]]:
    with suppress(Exception), images.opened(file) as image:
        if image.mode == "P":
            palette = image.getpalette() or []
            for index in np.unique(np.asarray(image)).tolist():
                yield index, tuple(palette[3 * index : 3 * index + 3])
