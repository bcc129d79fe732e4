"""Segment images with a small U-Net, at two sites whose scanners differ."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import fedpeel

rng = np.random.default_rng(0)
for site, shades in {"north": (40, 200, 120), "south": (150, 250, 60)}.items():
    for number in range(24):
        mask = Image.new("L", (24, 24))
        pen = ImageDraw.Draw(mask)
        for value, draw in {1: pen.ellipse, 2: pen.rectangle}.items():
            left, top = rng.integers(16, size=2)
            draw((left, top, left + 8, top + 8), fill=value)
        pixels = (np.take(shades, mask) + rng.normal(0, 20, mask.size)).clip(0, 255)
        image = Image.fromarray(pixels.astype("uint8"))
        for folder, picture in {"images": image, "masks": mask}.items():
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
