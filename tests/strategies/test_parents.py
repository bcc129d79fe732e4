"""With its own term off a method is its parent, bit for bit. With it on, it is not."""

import json
from functools import cache
from tempfile import mkdtemp

import pytest
import torch
from kit import personal_model, play, same_tensors
from toys import shallow

from fedpeel import Rule
from fedpeel.strategies import FedAvg
from fedpeel.strategies.parts.heads import SphereHead


class OnASphere(FedAvg):
    def build(self, make, variant):
        return {"model": SphereHead.install(make())}


def without_dropout(num_classes):
    """A second model's dropout would draw from the first one's random stream."""
    return shallow(num_classes, dropout=0)


CASES = {
    "fedprox": ({"mu": 0}, "fedavg"),
    "fedala": ({"eta": 0}, "fedavg"),
    "fedper": ({"private": []}, "fedavg"),
    "fedbn": ({"private": []}, "fedavg"),
    "l-dawa": ({"rule.warm-up": 4}, "fedavg"),
    "m-dawa": ({"rule.warm-up": 4}, "fedavg"),
    "euc": ({"rule.hold": 0}, "fedavg"),
    "loss-weighted": ({"rule.weighting": "samples"}, "fedavg"),
    "fedavg-ft": ({"adapt.lr": 0}, "fedavg"),
    "partialfed": ({"stage": 0}, "fedavg"),
    "moon": ({"mu": 0}, "fedavg"),
    "fedspu": ({"ratios": 1}, "fedavg"),
    "fedfa": ({"mu": 0, "calibration": 0}, "fedavg"),
    "fedsr": ({"l2r": 0, "cmi": 0}, "fedavg"),
    "fedheal": ({"tau": 0, "beta": 0}, "fedavg"),
    "dapperfl": ({"pruned": 0, "alpha": 0, "least-alpha": 0, "gamma": 0}, "fedavg"),
    "fedlsa": ({"lambda": 0}, f"{__file__}:OnASphere"),
    "feddyn": ({"alpha": 0}, "fairavg"),
    "fedas": ({"align-epochs": 0, "rule.weighting": "samples"}, "fedper"),
    "fedrep": ({"head-epochs": 0}, {"name": "fedbabu", "tuning-epochs": 0}),
    "fedgen": ({"lambda": 0}, "lg-fedavg"),
    "fedgh": ({"server-lr": 0}, {"name": "lg-fedavg", "rule": f"{__file__}:Still"}),
    "fedproto": ({"lambda": 0}, "local"),
    "ditto": ({"lambda": 0}, "local"),
    "pfedafm": ({"alpha-lr": 0}, "local"),
    "feddistill": ({"gamma": 0}, "local"),
    "fedtgp": ({"lambda": 0}, "local"),
    "fedsa": ({"lambda": 0, "contrast": 0, "calibration": 0}, "local"),
    "fedtsp": ({"lambda": 0}, "local"),
    "fml": ({"alpha": 1}, "local"),
    "fedkd": ({"distil": 0}, "local"),
}
QUICK = {
    "l-dawa": {"rule.warm-up": 2},
    "m-dawa": {"rule.warm-up": 2},
    "fedtsp": {"encoder": "random", "server-steps": 1},
    "fedtgp": {"server-epochs": 2},
    "fedgen": {"server-steps": 2},
    "fedlsa": {"server-steps": 2},
}


class Still(Rule):
    def combine(self, server, current, updates):
        return {}


@cache
def final(key):
    strategy = json.loads(key)
    settings = {"rounds": 3, "epochs": 2, "momentum": 0, "analysis.every": 0, "evaluate.every": 9}
    data = {"data.limit": 64, "partition": "dirichlet", "clients": 2, "model": without_dropout}
    model = personal_model(play(mkdtemp(dir="."), strategy=strategy, **settings | data), "client-0")
    return {name.removeprefix("own."): tensor for name, tensor in model.items()}


@pytest.mark.parametrize("name", CASES)
def test_a_method_is_its_parent_without_its_own_term(name):
    off, parent = CASES[name]
    expected, own = final(json.dumps(parent)), {"name": name} | QUICK.get(name, {})
    for settings, same in ((own | off, True), (own, False)):
        model = final(json.dumps(settings))
        assert (
            same_tensors({key: model.get(key, torch.zeros(0)) for key in expected}, expected)
            == same
        )


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("fedmrl", "coarse-weight"),
        ("fdse", "lambda"),
        ("feddbe", "kappa"),
        ("gpfl", "lambda"),
        ("gpfl", "mu"),
    ],
)
def test_the_term_of_a_method_with_a_network_of_its_own_does_something(name, key):
    assert not same_tensors(final(json.dumps(name)), final(json.dumps({"name": name, key: 0})))
