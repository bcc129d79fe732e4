"""Predict a binary risk with a one-logit model of your own, and score it with your own metric."""

from sklearn.datasets import load_breast_cancer
from torch import nn

import fedpeel


def net_benefit(outputs, labels):
    """Return each sample's net benefit of treating at a risk of 20%. That pools exactly."""
    treated = outputs.softmax(1)[:, 1] >= 0.2
    return treated * (labels - (1 - labels) * 0.2 / 0.8)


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
    run = fedpeel.run(data=biopsies, model=network, metric=net_benefit, **settings)
    print(run.score("net_benefit", "post"), run.score("auprc", "post"))
