"""Reads the values of segmentation masks, and writes predicted masks with the same values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, ImageOps

from fedpeel.data import images, scans
from fedpeel.data.source import Rows
from fedpeel.errors import InputError

LAYOUT = "Arrange the files as site/images/NAME.png beside site/masks/NAME.png."
EXACTLY = "Save masks as PNG with one value for each class, and resize them by nearest neighbour."
IGNORED = 255
"""What a batch's masks hold at a pixel that is neither learnt nor scored."""
_MOST_ROUNDING = 0.05
_COLOUR = 1 << 40  # added to a colour's 24 bits, to keep it apart from grey levels and indices


def decode(mask: Path | NDArray[Any], name: str) -> Rows:
    """Return a mask's value at each pixel: a palette index, a grey level or a colour."""
    if isinstance(mask, Path) and scans.suffix_of(mask):
        mask = of_scan(scans.read(mask, name))
    elif isinstance(mask, Path):
        mask = array_in(mask) if is_array(mask) else of_image(mask)
    if mask.dtype.kind not in "biuf" or (mask.dtype.kind == "f" and not (mask % 1 == 0).all()):
        raise InputError(
            f"There are values in {name} that are not whole numbers. {EXACTLY}",
            code="data.bad-targets",
        )
    return mask.astype(np.int64).reshape(sides_of(mask.shape))


def of_scan(values: NDArray[Any]) -> NDArray[Any]:
    """Return a scan's values as a mask. A slope in its header may have left 0.996 for 1."""
    whole = np.rint(values)
    return whole if np.allclose(values, whole, atol=_MOST_ROUNDING) else values


def without_channels(mask: Rows, axes: int) -> Rows:
    """Return a mask that has a channel of 0 and 1 for each class as one class for each pixel."""
    if mask.ndim != axes + 1 or mask.min() < 0 or mask.max() > 1:
        return mask
    if mask.shape[-1] < mask.shape[0]:
        mask = np.moveaxis(mask, -1, 0)
    classes = mask.sum(0)
    if classes.max() > 1:
        return mask
    has_background = classes.min() == 1
    return np.where(classes, mask.argmax(0) + (0 if has_background else 1), 0)


def sides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a mask's shape without the axis of a single channel."""
    if len(shape) > 2 and 1 in (shape[0], shape[-1]):
        return shape[1:] if shape[0] == 1 else shape[:-1]
    return shape


def channels_first(sample: NDArray[Any], sides: tuple[int, ...]) -> NDArray[Any]:
    """Return an input with its channels first, given the sides of its mask."""
    if sample.shape == sides:
        return sample[None]
    is_last = sample.shape[:-1] == sides != sample.shape[1:]
    return np.moveaxis(sample, -1, 0) if is_last else sample


def resized(mask: NDArray[Any], sides: Sequence[int]) -> NDArray[Any]:
    """Return a mask with these sides, in which each pixel takes the value at its centre."""
    pairs = zip(mask.shape, sides, strict=True)
    return mask[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in pairs))]


def spelled(value: int) -> str:
    """Return the name of a mask value's class, such as `255` or `#ff0000`."""
    return f"#{value - _COLOUR:06x}" if value >= _COLOUR else str(value)


def painted(indices: NDArray[Any], classes: Sequence[str]) -> NDArray[Any]:
    """Return a mask of class indices with each class's own value, in RGB if any is a colour."""
    if not any(name.startswith("#") for name in classes):
        values = np.array([int(name) for name in classes])
        return values.astype(np.result_type(*map(np.min_scalar_type, values))).take(indices)
    colours = [[*bytes.fromhex(at[1:])] if at[0] == "#" else [int(at)] * 3 for at in classes]
    return np.array(colours, np.uint8).take(indices, 0)


def is_array(file: Path) -> bool:
    return file.suffix.lower() == ".npy"


def array_in(file: Path) -> NDArray[Any]:
    """Return the array of an .npy file, mapped into memory."""
    try:
        return np.asarray(np.lib.format.open_memmap(file, "r"))
    except Exception:  # NumPy parses a damaged header as Python
        raise InputError(
            f"{file} is not a whole .npy file of numbers. Save it again.", code="data.damaged-file"
        ) from None


def of_image(file: Path, by_colour: bool = False, turn: int | None = None) -> NDArray[Any]:
    """Return the values of a mask's file.

    Args:
        file: The mask.
        by_colour: Return a palette's colours, and not its indices.
        turn: The EXIF orientation to apply in place of the file's own.
    """
    try:
        with images.opened(file) as image:
            if image.format == "JPEG":
                raise InputError(
                    f"{file} is a JPEG, which blurs a mask's values. {EXACTLY}",
                    code="data.bad-targets",
                )
            if turn:
                image.getexif()[ExifTags.Base.Orientation] = turn
            ImageOps.exif_transpose(image, in_place=True)
            if len(image.getbands()) == 1 and not (by_colour and image.mode == "P"):
                return np.asarray(image)
            red, green, blue = np.asarray(image.convert("RGB"), np.int64).transpose(2, 0, 1)
    except InputError:
        raise
    except Exception as error:
        raise images.unreadable(str(file), error) from None
    grey = (red == green) & (green == blue)
    return np.asarray(np.where(grey, red, _COLOUR + (red << 16) + (green << 8) + blue))
