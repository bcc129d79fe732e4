"""The demo: scikit-learn's handwritten digits, in four disjoint domains of different styles.

The digits and their labels are Alpaydin and Kaynak's (UCI, 1998). Only the styles are ours.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedpeel.data.source import Listing, Rows, Source
from fedpeel.randomness import stream

_SIDE = 32
_DOMAINS = ("chalk", "ink", "photo", "tilted")
_TRAINING_SAMPLES = 300
_VERSION = 1  # raise this when `_draw` changes, so that caches are rebuilt


def demo() -> Source:
    return Source(_listing, ("demo", _VERSION))


def _listing() -> Listing:
    from sklearn.datasets import load_digits, load_sample_images

    digits, photos = load_digits(), load_sample_images().images
    order = stream("demo").permutation(len(digits.target))
    domains = [_DOMAINS[row % len(_DOMAINS)] for row in range(len(order))]
    training = _TRAINING_SAMPLES * len(_DOMAINS)

    def read(rows: Rows) -> Iterator[Image.Image]:
        for row in rows:
            rng = stream("demo", int(row))
            pixels = _draw(digits.images[order[row]], domains[row], photos, rng)
            yield Image.fromarray(np.rint(pixels.clip(0, 1) * 255).astype(np.uint8))

    return Listing(
        ids=[f"digits:{index}" for index in order],
        labels=[str(digits.target[index]) for index in order],
        splits=["train" if row < training else "test" for row in range(len(order))],
        domains=domains,
        read=read,
    )


def _draw(
    digit: NDArray[Any], style: str, photos: list[NDArray[Any]], rng: np.random.Generator
) -> NDArray[Any]:
    """Return a digit drawn in one domain's style, as RGB values of about 0 to 1."""
    image = Image.fromarray((digit / 16).astype(np.float32))
    image = image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    if style == "tilted":
        image = image.rotate(rng.uniform(15, 45), Image.Resampling.BILINEAR)
    stroke: NDArray[Any] = np.asarray(image).clip(0, 1)[..., None].repeat(3, axis=2)
    if style == "ink":
        return np.asarray(1 - stroke)
    if style == "photo":
        photo = photos[rng.integers(len(photos))]
        top, left = (rng.integers(side - _SIDE) for side in photo.shape[:2])
        return np.asarray(np.abs(photo[top : top + _SIDE, left : left + _SIDE] / 255 - stroke))
    if style == "tilted":
        return np.asarray(stroke + rng.normal(0, 0.25, stroke.shape))
    return stroke
