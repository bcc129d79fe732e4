"""Decoding an image file into pixels of one size."""

import io
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fedpeel.errors import InputError

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
MAX_PIXELS = 150_000_000
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_TOO_LARGE = f"has more than the limit of {MAX_PIXELS:,} pixels. Shrink it, or cut it into tiles."


def decode(
    image: Image.Image | bytes | Path, name: str, size: int, channels: int
) -> NDArray[np.uint8]:
    """A size × size × channels array."""
    try:
        if isinstance(image, Image.Image):
            return _pixels(image, size, channels)
        with warnings.catch_warnings(action="ignore"):
            file = io.BytesIO(image) if isinstance(image, bytes) else image
            with Image.open(file, formats=_FORMATS) as opened:
                if opened.width * opened.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                opened.draft(None, (2 * size, 2 * size))
                ImageOps.exif_transpose(opened, in_place=True)
                return _pixels(opened, size, channels)
    except Image.DecompressionBombError:
        raise InputError(f"The image {name} {_TOO_LARGE}") from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = "it is not an image" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"Could not read {name}: {reason}. Replace or remove it.") from None


def _pixels(image: Image.Image, size: int, channels: int) -> NDArray[np.uint8]:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image, dtype=np.float64)
        full_scale = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= full_scale):
            raise ValueError(f"its values are not between 0 and {full_scale}")
        image = Image.fromarray(np.rint(values * 255 / full_scale).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    resized = image.resize((size, size), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(size, size, channels)
