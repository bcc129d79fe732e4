"""Train on a Hugging Face data set, with a Flower partitioner. This needs the `hub` extra.

The data set is a local folder, so nothing is downloaded. For one on the hub, write hf://OWNER/NAME.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import fedpeel

points = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["left", "right"])
points["label"] = np.where(points.left > points.right, "above", "below")
Path("points").mkdir(exist_ok=True)
points.to_parquet("points/train.parquet")

partition = {"name": "flwr-dirichlet", "alpha": 1.0}
fedpeel.run(data="hf://points", partition=partition, clients=3, rounds=1, engine="inline")
