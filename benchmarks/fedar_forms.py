"""Four readings of FedAR's client equations, judged on validation data alone.

python benchmarks/fedar_forms.py CIFAR10 CIFAR100
"""

import sys
from typing import Literal

from torch import nn

import fedpeel
from fedpeel.strategies import FedAR
from fedpeel.strategies.prototypes.guided import GuidedHead, _last_map

FORMS = ("pooled", "linear", "nonlinear", "normalised")


class Pooled(nn.Module):
    """Ignores what the network does after its last map, and projects that map's mean."""

    def __init__(self, last, channels, size):
        super().__init__()
        self.linear = nn.Linear(channels, size)
        last.register_forward_hook(self.keep)

    def keep(self, module, inputs, maps):
        self.mean = maps.mean((2, 3))

    def forward(self, features):
        return self.linear(self.mean)


class Form(FedAR):
    form: Literal[*FORMS] = "linear"

    def build(self, make, variant):
        modules = super().build(make, variant)
        for model in modules.values():
            (head,) = (each for each in model.modules() if isinstance(each, GuidedHead))
            linear = next(each for each in head.project.modules() if isinstance(each, nn.Linear))
            if self.form == "pooled":
                head.project = Pooled(*_last_map(model, make.example()), self.size)
            elif self.form == "nonlinear":
                head.project = nn.Sequential(linear, nn.ReLU(), nn.Linear(self.size, self.size))
            elif self.form == "normalised":
                head.project = nn.Sequential(linear, nn.BatchNorm1d(self.size))
            else:
                head.project = linear
        return modules


if __name__ == "__main__":
    encoder = "sentence-transformers/all-MiniLM-L6-v2"
    methods = [{"label": form, "strategy": Form(form=form, encoder=encoder)} for form in FORMS]
    for data in sys.argv[1:]:
        comparison = fedpeel.compare(
            methods=[{"strategy": "local"}, *methods],
            data={"name": data, "limit": 5000, "validation": 0.25},
            partition={"name": "dirichlet", "alpha": 0.1},
            clients=4,
            model="mixed",
            batch_size=10,
            momentum=0,
            lr=[0.003, 0.01],
            epochs=10,
            rounds=1,
            analysis={"every": 0},
            quiet=True,
        )
        print(data)
        for run in comparison.runs:
            name = run.settings["strategy"].get("form", "local")
            score = run.score("accuracy", "pre", "validation")
            print(f"  {name:<11} lr={run.settings['lr']:<6} validation {score:.1%}")
