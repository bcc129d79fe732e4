"""Train on images in folders that are laid out as site/class/file. Each site becomes a client."""

from pathlib import Path

import numpy as np
from PIL import Image

import fedpeel

rng = np.random.default_rng(0)
for site, side in (("north", 40), ("south", 24)):
    for label, shade in (("dark", 60), ("light", 190)):
        folder = Path("photos", site, label)
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(12):
            pixels = rng.normal(shade, 15, (side, side, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{number}.png")
Path("photos/south/dark/cut-off.jpg").write_bytes(b"")  # a broken image, which the run skips

fedpeel.run(data={"name": "photos", "size": 16, "broken": "skip"}, rounds=1, engine="inline")
