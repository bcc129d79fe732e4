"""Decodes images into pixels of one size."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError, features

from fedpeel.errors import InputError

SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm"),
    *(".ppm", ".tif", ".tiff", ".webp"),
}
MAX_PIXELS = 150_000_000
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_FORMATS_HERE = (*_FORMATS, "AVIF") if "avif" in features.modules else _FORMATS
_TOO_LARGE = f"has more than the limit of {MAX_PIXELS:,} pixels. Shrink it, or cut it into tiles."


@dataclass
class Format:
    """The size, channels and depth that all images of a data set are brought to."""

    size: int
    channels: int
    bits: int = 16
    """How many bits of a 16-bit image are in use."""
    brightest: int = 0
    """The largest value in the last image, if that had 16 bits, and otherwise 0."""

    def decode(self, image: Image.Image | bytes | Path, name: str) -> NDArray[np.uint8]:
        """Return an image as an upright array of size × size × channels."""
        try:
            if isinstance(image, Image.Image):
                return self._pixels(ImageOps.exif_transpose(image))
            with opened(image) as whole:
                # No `draft`: a JPEG has to give the same pixels as a file and as a PIL image.
                ImageOps.exif_transpose(whole, in_place=True)
                return self._pixels(whole)
        except Exception as error:  # each of Pillow's decoders fails in its own way
            raise unreadable(name, error) from None

    def _pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        self.brightest = int(np.asarray(image).max()) if image.mode.startswith("I") else 0
        plain = as_8_bits(image, self.channels, self.bits)
        resized = plain.resize((self.size, self.size), Image.Resampling.BILINEAR)
        return np.asarray(resized).reshape(self.size, self.size, self.channels)


def depth_of(brightest: int) -> int:
    """Return the smallest usual number of bits that holds this value."""
    return next(bits for bits in (8, 10, 12, 14, 16) if brightest < 2**bits)


@contextmanager
def opened(image: bytes | Path) -> Iterator[Image.Image]:
    """Open an image without decoding it, and refuse one that has too many pixels."""
    file = io.BytesIO(image) if isinstance(image, bytes) else image
    with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS_HERE) as found:
        if found.width * found.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield found


def unreadable(name: str, error: Exception) -> InputError:
    """Return the error to raise for an image that Pillow could not read."""
    if isinstance(error, Image.DecompressionBombError):
        return InputError(f"The image {name} {_TOO_LARGE}", code="data.too-large")
    reason = getattr(error, "strerror", None) or error
    if isinstance(error, UnidentifiedImageError):
        reason = "it is not in a supported image format"
    return InputError(
        f"Could not read {name}: {reason}. Replace or remove it.", code="data.damaged-file"
    )


def array_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """Return the height, width and channels if an array of this shape can be one image."""
    if len(shape) == 2:
        return shape[0], shape[1], 1
    if len(shape) == 3 and shape[2] in (1, 3, 4):
        return shape[0], shape[1], shape[2]
    return (shape[1], shape[2], shape[0]) if len(shape) == 3 and shape[0] in (1, 3) else None


def from_array(sample: Any, name: str) -> Image.Image:
    """Return the image in a uint8 array, whose channels may come first or last."""
    pixels = np.asarray(sample) if hasattr(sample, "__array__") else np.asarray(None)
    shape = array_shape(pixels.shape)
    if shape is None or pixels.dtype != np.uint8 or not pixels.size:
        raise InputError(
            f"The model takes images, but {name} is {pixels.dtype} {pixels.shape}. Give a file, "
            "a PIL image, or a uint8 array of height × width × channels.",
            code="data.unsuited-input",
        )
    if pixels.ndim == 3 and pixels.shape != shape:
        pixels = pixels.transpose(1, 2, 0)
    return Image.fromarray(pixels.reshape(shape[:2]) if shape[2] == 1 else pixels)


def as_8_bits(image: Image.Image, channels: int = 3, bits: int = 16) -> Image.Image:
    """Return the image in 8-bit grey or RGB, with any transparent parts on white."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image, dtype=np.float64)
        full_scale = 1 if image.mode == "F" else 2**bits - 1
        if not (values.min() >= 0 and values.max() <= full_scale):
            raise ValueError(f"its values are not between 0 and {full_scale}")
        image = Image.fromarray(np.rint(values * 255 / full_scale).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")
