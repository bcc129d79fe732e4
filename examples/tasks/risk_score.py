"""Predict a binary risk with a one-logit model of your own, and score it with your own metric."""

from sklearn.datasets import load_breast_cancer
from torch import nn

import fedpeel


def brier(outputs, labels):
    """Return each sample's Brier score. A value for each sample makes the pooled mean exact."""
    return (outputs.softmax(1)[:, 1] - labels) ** 2


brier.lower_is_better = True

if __name__ == "__main__":
    biopsies = load_breast_cancer(as_frame=True).frame  # Wolberg et al., 1995
    network = nn.Sequential(nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 1))
    settings = {
        "clients": 3,
        "local_steps": 20,
        "optimizer": "adam",
        "rounds": 3,
        "engine": "inline",
    }
    run = fedpeel.run(data=biopsies, model=network, metric=brier, **settings)
    print(run.score("brier", "post"), run.score("auprc", "post"))
