"""Images beside their masks, at two sites whose scanners differ. The model is a small U-Net."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import fedpeel

rng = np.random.default_rng(0)
for site, shades in {"north": (40, 200, 120), "south": (150, 250, 60)}.items():
    for number in range(24):
        mask = Image.new("L", (24, 24))
        for value, draw in enumerate(
            (ImageDraw.Draw(mask).ellipse, ImageDraw.Draw(mask).rectangle), 1
        ):
            left, top = rng.integers(16, size=2)
            draw((left, top, left + 8, top + 8), fill=value)
        image = (np.take(shades, mask) + rng.normal(0, 20, mask.size)).clip(0, 255)
        for folder, picture in (
            ("images", Image.fromarray(image.astype("uint8"))),
            ("masks", mask),
        ):
            Path("scans", site, folder).mkdir(parents=True, exist_ok=True)
            picture.save(f"scans/{site}/{folder}/{number}.png")

settings = {
    "batch_size": 4,
    "optimizer": "adam",
    "rounds": 3,
    "augment": "flip",
    "engine": "inline",
}
run = fedpeel.run(data={"name": "scans", "size": 24}, task="segmentation", **settings)
(mask,) = fedpeel.load(run.path, client="north").predict("scans/north/images/0.png")
print(np.unique(mask, return_counts=True))
