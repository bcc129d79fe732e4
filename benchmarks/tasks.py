"""Each task's `centralized` score beside that of a plain PyTorch loop, as a Markdown table.

python benchmarks/tasks.py AMAZON_REVIEWS [--reports FOLDER]

It needs nilearn, for the brain template that comes with it. Both sides get the same split,
network, initial weights and settings. `--reports` makes a federated run of each instead.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from nilearn import datasets as brains
from scipy.stats import ttest_rel
from sklearn import datasets, metrics
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import scale
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import fedpeel
from fedpeel.models import MODELS
from fedpeel.trained import SavedRun

SEEDS, ROUNDS = range(10), 5


def reviews(folder):
    """Return reviews labelled `positive` and by four kinds of product. A site sells two kinds."""
    table = pd.read_parquet(folder).head(2400)
    words = CountVectorizer(max_features=2000, binary=True).fit_transform(table.text).toarray()
    labels = pd.get_dummies(table.domain).assign(positive=table.label == table.label.max())
    return words, labels.to_numpy(), (pd.factorize(table.domain)[0] + table.index % 2) % 4


def slices():
    """Return slices of ICBM152 (Fonov et al., 2011) and tissue masks, one orientation a site."""
    loaders = (
        brains.load_mni152_template,
        brains.load_mni152_gm_template,
        brains.load_mni152_wm_template,
    )
    image, grey, white = (load(resolution=2).get_fdata()[2:98, 10:106] for load in loaders)
    tissue = np.argmax([1 - grey - white, grey, white], 0)
    volumes = [np.pad(each, [(0, 0), (0, 0), (0, 1)]) for each in (image, tissue)]
    x, y = (
        np.concatenate([np.moveaxis(v, at, 0)[16:80, ::3, ::3] for at in range(3)]) for v in volumes
    )
    return x[:, None], y, np.arange(3).repeat(64)


def of_scikit_learn(load):
    x, y = load(return_X_y=True)
    return scale(x), y, pd.qcut(x[:, 0], 3, labels=False)


def dice_and_entropy(logits, masks):
    chances, truth = logits.softmax(1)[:, 1:], functional.one_hot(masks, 3).movedim(-1, 1)[:, 1:]
    dice = (2 * (chances * truth).sum((0, 2, 3)) + 1) / ((chances + truth).sum((0, 2, 3)) + 1)
    return functional.cross_entropy(logits, masks) + 1 - dice.mean()


def plain(task, train, test, settings, run):
    torch.manual_seed(run.settings["seed"])
    x, y = torch.tensor(train[0]), torch.tensor(train[1])
    if task == "segmentation":
        network, loss = MODELS["unet"](3, x.shape[1:]), dice_and_entropy
    else:
        y = y.float().view(len(y), -1)
        network = MODELS["mlp"](y.shape[1], x.shape[1:])
        loss = functional.binary_cross_entropy_with_logits
    network.load_state_dict(SavedRun(run.path).network(trained=False).state_dict())
    mean, deviation = 0, 1
    if task == "regression":
        mean, deviation, loss = y.mean(), y.std(), functional.mse_loss
        y = (y - mean) / deviation
    kind = torch.optim.Adam if "optimizer" in settings else partial(torch.optim.SGD, momentum=0.5)
    optimizer = kind(network.parameters(), settings["lr"])
    for _ in range(3 * ROUNDS):
        for inputs, labels in DataLoader(TensorDataset(x, y), settings["batch_size"], shuffle=True):
            optimizer.zero_grad()
            loss(network(inputs), labels).backward()
            optimizer.step()
    outputs = (network.eval()(torch.tensor(test[0])) * deviation + mean).detach()
    if task == "segmentation":
        return metrics.f1_score(
            test[1].ravel(), outputs.argmax(1).ravel(), labels=[1, 2], average="macro"
        )
    return (metrics.r2_score if task == "regression" else metrics.roc_auc_score)(test[1], outputs)


def one_logit(input_shape):
    return MODELS["mlp"](1, input_shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", type=Path)
    parser.add_argument("--reports", type=Path)
    given = parser.parse_args()
    torch.set_num_threads(1)
    cases = {
        "supervised": (of_scikit_learn(datasets.load_breast_cancer), "auroc", 0.01, 32),
        "regression": (of_scikit_learn(datasets.load_diabetes), "r2", 0.01, 32),
        "multilabel": (reviews(given.reviews), "auroc", 0.1, 32),
        "segmentation": (slices(), "dice", 0.003, 8),
    }
    print(
        "| task | score (%) | `centralized` | a plain loop | difference |\n|---|---|---:|---:|---:|"
    )
    for task, ((x, y, sites), metric, lr, batch) in cases.items():
        held = np.random.default_rng(0).random(len(x)) < 0.25
        train, test = ((x[rows].astype("float32"), y[rows], sites[rows]) for rows in (~held, held))
        data = {at: [*zip(*part, strict=True)] for at, part in (("train", train), ("test", test))}
        settings = {"task": task, "metric": metric, "lr": lr, "batch_size": batch, "rounds": ROUNDS}
        settings |= {"data": lambda data=data: data, "engine": "inline", "threads": 1}
        if task == "supervised":
            settings["model"] = one_logit
        elif task == "segmentation":
            settings["optimizer"] = "adam"
        if given.reports:
            fedpeel.run(**settings, out=given.reports / task)
            continue
        with tempfile.TemporaryDirectory() as out:
            settings |= {"strategy": "centralized", "analysis.every": 0, "run-reports": False}
            fedpeel.compare(**settings, seed=list(SEEDS), out=out, quiet=True)
            runs = [fedpeel.Run(file.parent) for file in Path(out).glob("*/summary.json")]
            theirs = 100 * np.array([plain(task, train, test, settings, run) for run in runs])
        ours = 100 * np.array([run.score(metric, "post") for run in runs])
        low, high = ttest_rel(ours, theirs).confidence_interval()
        cells = [f"{each.mean():.1f} ± {each.std(ddof=1):.1f}" for each in (ours, theirs)]
        gap = f"{(low + high) / 2:+.2f} ({low:+.2f} to {high:+.2f})"
        print(f"| `{task}` | {metric} | {' | '.join(cells)} | {gap} |", flush=True)


if __name__ == "__main__":
    main()
