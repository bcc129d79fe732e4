"""Data sets that torchvision downloads."""

from pathlib import Path

import numpy as np
from PIL import Image

from fedpeel.data.source import Listing, Source
from fedpeel.errors import InputError, describe


def from_torchvision(kind: str, downloads: Path, size: int, channels: int) -> Source:
    """Return the source for torchvision's data set class `kind`, kept in `downloads`."""
    return Source(lambda: _listing(kind, downloads), kind, size, channels)


def _listing(kind: str, downloads: Path) -> Listing:
    import torchvision

    # CIFAR is published as pickles. torchvision opens them only once their checksums match.
    try:
        parts = {
            split: getattr(torchvision.datasets, kind)(downloads, split == "train", download=True)
            for split in ("train", "test")
        }
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Could not download {kind} ({describe(error)[:200]}). Without a network, put "
            f"torchvision's files for it in {downloads}, or name a copy of your own: data=PATH.",
            code="data.download-failed",
        ) from None
    pixels = np.concatenate([np.asarray(part.data) for part in parts.values()])
    classes = [name.split(" - ")[0] for name in parts["train"].classes]  # "0 - zero"
    return Listing(
        ids=[f"{split}:{row}" for split, part in parts.items() for row in range(len(part))],
        splits=[split for split, part in parts.items() for _ in range(len(part))],
        labels=[classes[int(target)] for part in parts.values() for target in part.targets],
        classes=classes,
        read=lambda rows: (Image.fromarray(pixels[row]) for row in rows),
    )
