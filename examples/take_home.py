"""From a folder of images to a model in use. The export needs fedpeel's `onnx` extra."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import fedpeel

rng = np.random.default_rng(0)
for site in ("sites/north", "sites/south", "new-site"):
    for colour, level in (("dark", 60), ("light", 180)):
        Path(site, colour).mkdir(parents=True, exist_ok=True)
        for number in range(24):
            pixels = rng.integers(level - 50, level + 50, (40, 40, 3), np.uint8)
            Image.fromarray(pixels).save(Path(site, colour, f"{number}.png"))

run = fedpeel.run(
    data="sites", strategy="fedbn", batch_size=8, rounds=3, analysis={"every": 0}, engine="inline"
)

model = fedpeel.load(run.path, client="north")
print(
    model.classes, model.predict("new-site/dark/0.png"), model.probabilities("new-site/dark/0.png")
)

for command in (["predict", "new-site/light/0.png"], ["evaluate", "data=new-site"], ["export"]):
    words = [command[0], run.path, *command[1:], "client=north"]
    subprocess.run([sys.executable, "-m", "fedpeel", *words], check=True)

# From here on, nothing of fedpeel or torch is needed.
session = onnxruntime.InferenceSession(run.path / "model-north.onnx")
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
image = Image.open("new-site/dark/0.png").convert("RGB").resize((32, 32), Image.Resampling.BILINEAR)
(probabilities,) = session.run(None, {"input": np.asarray(image)[None]})
print(classes[probabilities.argmax()], probabilities)
