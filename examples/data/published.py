"""Train on Tiny-ImageNet in the layout of its archive. Random pixels stand in for its photos."""

from pathlib import Path

import numpy as np
from PIL import Image

import fedpeel

rng, root = np.random.default_rng(0), Path("tiny-imagenet-200")
classes, answers = ["n01443537", "n01629819"], []
for number in range(40):
    label = classes[number % 2]
    folder = root / ("val" if number < 8 else f"train/{label}") / "images"
    folder.mkdir(parents=True, exist_ok=True)
    pixels = rng.integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(folder / f"{number}.JPEG")
    answers.append(f"{number}.JPEG\t{label}\t0\t0\t63\t63")
(root / "wnids.txt").write_text("\n".join(classes))
(root / "val/val_annotations.txt").write_text("\n".join(answers[:8]))

fedpeel.run(data={"name": "tiny-imagenet-200", "size": 16}, clients=2, rounds=1, engine="inline")
