"""Two clients and a two-layer model, on which a method can be transcribed by hand.

Batches hold a client's whole data, so that their order cannot matter.
"""

import torch
from kit import personal_model, play, tiny
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from fedpeel.data import Preparation
from fedpeel.experiment import Experiment
from fedpeel.experiment.building import build_modules, model_maker, profiles_of

LR = 0.1
SIZES = {"a": 6, "b": 12}
GENERATOR = torch.Generator().manual_seed(0)
X = {name: torch.randn(size, 3, generator=GENERATOR) for name, size in SIZES.items()}
Y = {"a": torch.arange(6) % 2, "b": torch.arange(12) % 3}
SHAPES = {"body.weight": (4, 3), "body.bias": (4,), "head.weight": (3, 4), "head.bias": (3,)}
START = {name: torch.randn(shape, generator=GENERATOR) for name, shape in SHAPES.items()}


def samples():
    rows = [(x, y, name) for name in X for x, y in zip(X[name], Y[name], strict=True)]
    return {"train": rows, "test": rows}


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 4), nn.Linear(4, 3)
        self.load_state_dict(START)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def run(strategy, grid=None, **settings):
    base = {"data": samples, "model": Small, "rounds": 2, "epochs": 3, "momentum": 0, "lr": LR}
    return play("run", grid, strategy=strategy, **base | {"analysis.every": 0} | settings)


def brief(out, grid=None, **settings):
    """Run the toy pictures with few samples and no analysis, for tests that compare weights."""
    small = {
        "data.limit": 72,
        "rounds": 2,
        "batch_size": 8,
        "evaluate.every": 9,
        "analysis.every": 0,
    }
    return play(out, grid, **small | settings)


def features(w, name):
    return (X[name] @ w["body.weight"].T + w["body.bias"]).tanh()


def head(w, z):
    return z @ w["head.weight"].T + w["head.bias"]


def scores(w, name):
    return head(w, features(w, name))


def task_loss(w, name):
    return cross_entropy(scores(w, name), Y[name])


def descend(w, loss, steps=3, lr=LR):
    for _ in range(steps):
        gradient = torch.func.grad(loss)(w)
        w = {key: w[key] - lr * gradient[key] for key in w}
    return w


def mean(models):
    return {key: sum(SIZES[name] * models[name][key] for name in SIZES) / 18 for key in models["a"]}


def pulled(name, towards, strength):
    return lambda w: (
        task_loss(w, name) + strength / 2 * sum(((w[k] - towards[k]) ** 2).sum() for k in w)
    )


def alone(name):
    return lambda w: task_loss(w, name)


def part(w, prefix):
    return {key: w[key] for key in w if key.startswith(prefix)}


def descend_part(w, prefix, loss, steps=3, lr=LR):
    return w | descend(part(w, prefix), lambda own: loss(w | own), steps, lr)


def prefixed(prefix, w):
    return {prefix + key: w[key] for key in w}


def within(prefix, w):
    return {key.removeprefix(prefix): w[key] for key in part(w, prefix)}


def class_means(values, name):
    return {int(c): values[Y[name] == c].mean(0) for c in Y[name].unique()}


def pooled_means(own):
    every = torch.cat([features(own[name], name) for name in SIZES])
    return torch.stack([every[torch.cat([*Y.values()]) == c].mean(0) for c in range(3)])


def built(strategy, client=False, model=Small):
    """The modules that the server, or a client, starts from."""
    experiment = Experiment.from_flat(tiny(strategy=strategy, model=model))
    make = model_maker(experiment, 3, Preparation(kind="array", shape=(3,)))
    return build_modules(experiment, make, profiles_of(experiment, SIZES)[0] if client else None)


def assert_models(result, expected):
    for name in SIZES:
        found = personal_model(result, name)
        assert_close({key: found[key] for key in expected[name]}, expected[name], atol=1e-4, rtol=0)
