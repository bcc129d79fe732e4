"""Reads Digit-Five's MATLAB files, from Peng et al. (2019) or KD3A (Feng et al., 2021)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from fedpeel.data import images
from fedpeel.data.source import Listing, Rows, Source, stamp_of
from fedpeel.errors import InputError, describe
from fedpeel.text import listed

FILES = {
    ("mnist", "train"): ("mnist_data.mat", "train_32", "label_train"),
    ("mnist", "test"): ("mnist_data.mat", "test_32", "label_test"),
    ("mnist_m", "train"): ("mnistm_with_label.mat", "train", "label_train"),
    ("mnist_m", "test"): ("mnistm_with_label.mat", "test", "label_test"),
    ("svhn", "train"): ("svhn_train_32x32.mat", "X", "y"),
    ("svhn", "test"): ("svhn_test_32x32.mat", "X", "y"),
    ("syn", "train"): ("syn_number.mat", "train_data", "train_label"),
    ("syn", "test"): ("syn_number.mat", "test_data", "test_label"),
    ("usps", "train"): ("usps_28x28.mat", "dataset", "dataset"),
    ("usps", "test"): ("usps_28x28.mat", "dataset", "dataset"),
}
"""For each domain and split: the file, and its variables for the images and the labels."""
_AS_IN_KD3A = {("syn", at): (f"synth_{at}_32x32.mat", "X", "y") for at in ("train", "test")}
_Part = tuple[str, str]


def digit_five(root: Path) -> Source | None:
    """Return the source for the Digit-Five files in a folder, or None if it has none."""
    present = [part for part in FILES if (root / _file(root, part)[0]).is_file()]
    stamp = stamp_of(root / _file(root, part)[0] for part in present)
    return Source(lambda: _listing(root, present), stamp) if present else None


def _file(root: Path, part: _Part) -> tuple[str, str, str]:
    """Return the part's entry of `FILES`, or KD3A's entry if only that file exists."""
    other = _AS_IN_KD3A.get(part, FILES[part])
    return next((at for at in (FILES[part], other) if (root / at[0]).is_file()), FILES[part])


def _listing(root: Path, parts: list[_Part]) -> Listing:
    labels = [_digits(_variable(root, *part, labels=True)) for part in parts]
    places = [part for part, own in zip(parts, labels, strict=True) for _ in own]

    def read(rows: Rows) -> Iterator[Image]:
        start = 0
        for (domain, split), own in zip(parts, labels, strict=True):
            file, variable, _ = _file(root, (domain, split))
            pixels = _variable(root, domain, split, labels=False)
            pixels = np.moveaxis(pixels, -1, 0) if variable == "X" else pixels
            if len(pixels) != len(own):
                raise InputError(
                    f"{root / file} lacks one label per image. Fetch it again.",
                    code="data.damaged-file",
                )
            scale = 255 if pixels.dtype.kind == "f" and pixels.max() <= 1 else 1
            for row in rows[(rows >= start) & (rows < start + len(own))] - start:
                yield images.from_array(np.rint(pixels[row] * scale).astype(np.uint8), file)
            start += len(own)

    absent = sorted({FILES[part][0] for part in FILES if part not in parts})
    return Listing(
        ids=[
            f"{domain}/{split}:{row}"
            for (domain, split), own in zip(parts, labels, strict=True)
            for row in range(len(own))
        ],
        labels=[str(digit) for own in labels for digit in own],
        splits=[split for _, split in places],
        domains=[domain for domain, _ in places],
        read=read,
        notes=[f"Digit-Five is incomplete: {root} lacks {listed(absent)}."] if absent else [],
    )


def _variable(root: Path, domain: str, split: str, labels: bool) -> NDArray[Any]:
    from scipy.io import loadmat

    file, *names = _file(root, (domain, split))
    try:
        value = loadmat(root / file, variable_names=[names[labels]])[names[labels]]
        return np.asarray(value[int(split == "test")][int(labels)] if domain == "usps" else value)
    except Exception as error:
        raise InputError(
            f"{root / file} is not Digit-Five's file ({describe(error)}). Fetch it again.",
            code="data.damaged-file",
        ) from None


def _digits(labels: NDArray[Any]) -> list[int]:
    """Return the labels as digits. Some files are one-hot, and some write the digit 0 as 10."""
    digits = labels.argmax(axis=1) if labels.shape[1] > 1 else labels[:, 0]
    return [int(digit) % 10 for digit in digits]
