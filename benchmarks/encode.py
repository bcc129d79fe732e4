"""Save a sample of each data set as the features of `model=pretrained`, for auto.py.

python benchmarks/encode.py DATA OUT [NAME ...]

Every method then starts from the same frozen encoder, and the encoder runs only once.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from fedpeel.experiment import Experiment
from fedpeel.experiment.building import load_data, model_maker
from fedpeel.experiment.encoders import with_encoder
from fedpeel.tasks.features import features_of
from fedpeel.training.batches import Batches

SAMPLES = {
    "office_caltech": {},
    "amazon_reviews": {"data.limit": 4000, "data.tokens": 128},
    "cifar100": {"data.limit": 4000},
    "tiny_imagenet": {"data.limit": 4000},
}


def encode(source, settings, file):
    given = Experiment.from_flat({"data": str(source), "model": "pretrained"} | settings)
    experiment = with_encoder(given, deployed=False)
    dataset = load_data(experiment)
    model = experiment.model.suited_to(dataset.input_shape, dataset.pixels)
    make = model_maker(experiment.with_values(model=model), len(dataset.classes), dataset.unfitted)
    samples = Batches.of(dataset, np.arange(len(dataset.labels)), 16, torch.device("cpu"), False)
    features, labels = features_of(make(), samples)
    arrays = {"x": features.numpy(), "y": labels.numpy()}
    if dataset.has_domains:
        arrays["domain"] = np.array(dataset.domain_names)[dataset.domains]
    np.savez(file, **arrays)


def main(data, out, *names):
    Path(out).mkdir(parents=True, exist_ok=True)
    for name in names or SAMPLES:
        if not (file := Path(out, f"{name}.npz")).exists():
            encode(Path(data, name).resolve(), SAMPLES.get(name, {"data.limit": 2000}), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
