"""Four readings of FedAR's client equations, judged on validation data alone.

python benchmarks/fedar_forms.py CIFAR10 CIFAR100
"""

import sys
from typing import Literal

from torch import nn

import fedpeel
from fedpeel.strategies import FedAR
from fedpeel.strategies.prototypes.guided import GuidedHead

FORMS = ("pooled", "linear", "nonlinear", "normalised")


class Form(FedAR):
    form: Literal[*FORMS] = "linear"

    def build(self, make, variant):
        modules = super().build(make, variant)
        for model in modules.values():
            (head,) = (each for each in model.modules() if isinstance(each, GuidedHead))
            linear = head.project
            if self.form == "nonlinear":
                head.project = nn.Sequential(linear, nn.ReLU(), nn.Linear(self.size, self.size))
            elif self.form == "normalised":
                head.project = nn.Sequential(linear, nn.BatchNorm1d(self.size))
        return modules


if __name__ == "__main__":
    encoder = "sentence-transformers/all-MiniLM-L6-v2"
    forms = {form: Form(form=form, pool=form == "pooled", encoder=encoder) for form in FORMS}
    methods = [{"label": form, "strategy": strategy} for form, strategy in forms.items()]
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
