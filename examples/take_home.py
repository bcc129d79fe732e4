"""Train on a folder of images, then predict, evaluate and export. This needs the `onnx` extra."""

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
photo = "new-site/dark/0.png"
print(model.classes, model.predict(photo), model.probabilities(photo))

for command in (["predict", "new-site/light/0.png"], ["evaluate", "data=new-site"], ["export"]):
    words = [command[0], run.path, *command[1:], "client=north"]
    subprocess.run([sys.executable, "-m", "fedpeel", *words], check=True)

# The exported model runs without fedpeel or torch.
session = onnxruntime.InferenceSession(run.path / "model-north.onnx")
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
image = Image.open(photo).convert("RGB").resize((32, 32), Image.Resampling.BILINEAR)
(probabilities,) = session.run(None, {"input": np.asarray(image)[None]})
print(classes[probabilities.argmax()], probabilities)
