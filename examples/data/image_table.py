"""Train on a table of image paths and labels, keeping each patient in one client and split."""

from pathlib import Path

import numpy as np
from PIL import Image

import fedpeel

rng = np.random.default_rng(0)
Path("scans/images").mkdir(parents=True, exist_ok=True)
lines = ["file,patient,diagnosis"]
for number in range(48):
    patient = number // 2
    pixels = rng.normal(60 + 120 * (patient % 2), 15, (20, 20)).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(f"scans/images/{number}.png")
    lines.append(f"images/{number}.png,p{patient},{['healthy', 'ill'][patient % 2]}")
Path("scans/labels.csv").write_text("\n".join(lines))

data = {"name": "scans/labels.csv", "group": "patient", "size": 16, "channels": 1}
fedpeel.run(data=data, clients=2, rounds=1, engine="inline")
