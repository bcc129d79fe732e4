"""Train on CT volumes that are laid out as site/class/file. This needs the `medical` extra."""

from itertools import product
from pathlib import Path

import nibabel
import numpy as np

import fedpeel

rng = np.random.default_rng(0)
for site, label, patient in product(("north", "south"), ("clear", "nodule"), range(16)):
    hounsfield = rng.normal(-800, 100, (24, 24, 24))
    if label == "nodule":
        hounsfield[8:16, 8:16, 8:16] += 850
    folder = Path("scans", site, label)
    folder.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(hounsfield.astype(np.int16), np.eye(4))
    image.to_filename(folder / f"{patient}.nii.gz")

lungs = {"name": "scans", "size": 16, "window": [-1000, 400]}
fedpeel.run(data=lungs, batch_size=4, rounds=2, engine="inline")
