"""What users bring from Python: data, models, optimisers, augmentations, and hooks' needs."""

from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from kit import ROOT, bits, go_on, play, raises, weights
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import fedpeel
from fedpeel import InputError, RunError, Strategy
from fedpeel.config import code
from fedpeel.models import Models, ModelSettings

X = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
FRAME = pd.DataFrame(X.double().numpy(), columns=[*"abcd"]).assign(sick=Y, site=["n", "s"] * 30)
PLAIN = {"model": "mlp", "rounds": 2, "analysis.every": 0}


def test_a_dataframe_gives_what_its_file_does():
    untidy = FRAME.assign(b=["?", *FRAME.b[1:]], kind=pd.Categorical([None, "x", "y"] * 20))
    untidy.to_csv("rows.csv", index=False)
    by_site = {site: rows.drop(columns="site") for site, rows in untidy.groupby("site")}
    runs = [
        play(str(at), data={"name": data, "label": "sick"}, **PLAIN)
        for at, data in enumerate(["rows.csv", untidy, by_site])
    ]
    assert bits(runs[0]) == bits(runs[1]) == bits(runs[2])


def test_a_dataset_and_a_dict_of_them_are_taken_as_they_are():
    whole, halves = TensorDataset(X, Y), [TensorDataset(X[at::2], Y[at::2]) for at in (0, 1)]
    given = (whole, DataLoader(whole, 7), lambda: whole)
    runs = [play(str(at), data=data, clients=2, **PLAIN) for at, data in enumerate(given)]
    assert bits(runs[0]) == bits(runs[1]) == bits(runs[2])
    data = {"north": halves[0], "south": {"train": halves[1], "test": whole}}
    with raises("partition.too-few-samples", "north, south", "data.leaks=allow"):
        play("sites", data=data, **PLAIN)
    run = play("sites", data=data, **PLAIN, **{"data.leaks": "allow"})
    sizes = run.partition.groupby(["client", "split"]).samples.sum()
    assert (sizes["north"].tolist(), sizes["south"].tolist()) == ([8, 22], [60, 30])
    assert not [*Path("sites").glob("code/**/*.py")]


def test_a_dataset_of_pil_images_is_one_of_images():
    pictures = [(Image.new("L", (9 + at, 9), 200 * (at % 2) + at), at % 2) for at in range(20)]
    play("run", data={"name": lambda: pictures, "size": 6}, clients=2, **PLAIN)
    assert fedpeel.load("run").predict([pictures[0][0], pictures[1][0]]) == ["0", "1"]


def test_a_model_instance_is_the_start_and_stays_as_it_is():
    model, settings = nn.Sequential(nn.Linear(4, 2)), PLAIN | {"data": TensorDataset(X, Y)}
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert_close(weights(play("still", **settings | {"model": model, "lr": 0})), before)
    run = play("run", **settings | {"model": model})
    assert_close(model.state_dict(), before)
    nn.init.zeros_(model[0].weight)
    with pytest.raises(InputError, match="has changed since the run began"):
        go_on("run", rounds=3)
    del code.live_objects[run.settings["model"]["name"]]  # as in another process
    with raises("code.not-importable", "Sequential"):
        fedpeel.load("run")
    again = fedpeel.load("run", model=nn.Sequential(nn.Linear(4, 2)))
    assert_close(again.network.state_dict(), weights(run))


@pytest.mark.parametrize("model", ["mlp", nn.Linear(4, 2)])
def test_a_seed_gives_other_initial_weights_and_always_the_same(model):
    make = Models(ModelSettings(name=model), 2, (4,))
    first = [next(make(seed=seed).parameters()) for seed in (None, 0, 1, 1)]
    assert [first[at].equal(first[at + 1]) for at in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        ({"optimizer": "adam", "weight-decay": 0.1}, partial(torch.optim.Adam, weight_decay=0.1)),
        ({"momentum": 0}, "torch.optim:SGD"),
    ],
)
def test_a_built_in_optimizer_is_torchs_given_as_your_own(ours, torchs):
    settings = {"rounds": 2, "lr": 0.01, "analysis.every": 0, "data.limit": 48}
    theirs = play("theirs", optimizer=torchs, **settings)
    assert_close(weights(play("ours", **ours | settings)), weights(theirs))
    assert not [*Path("theirs").glob("code/**/sgd.py")]


class Counting(Strategy):
    def train(self, client):
        client.state["sizes"] = torch.zeros(0)
        update = super().train(client)
        return update | {"told": torch.tensor([client.steps, client.lr, *client.state["sizes"]])}

    def gradients(self, step):
        assert not torch.is_grad_enabled()
        sizes = [*step.client.state["sizes"], len(step.batch.labels)]
        step.client.state["sizes"] = torch.tensor(sizes)

    def aggregate(self, server, updates):
        server.record("told", next(updates).payload["told"])
        server.record("lr at the server", server.lr)


@pytest.mark.parametrize(
    ("steps", "sizes"), [(1, [16]), (3, [16, 16, 13]), (5, [16, 16, 13, 16, 16])]
)
def test_local_steps_are_taken_exactly_and_hooks_know_them_and_the_rate(steps, sizes):
    settings = {"local-steps": steps, "epochs": 3, "clients": 1, "schedule": "cosine"}
    run = play("run", data=TensorDataset(X, Y), strategy=Counting, **PLAIN | settings)
    last = run.metrics.query("round == 2").groupby("metric").value.agg(list)
    assert last["told"] == pytest.approx([steps, *last["lr"], *sizes])
    assert last["lr at the server"] == last["lr"] < [0.05]


def test_as_many_steps_as_epochs_have_change_no_bit():
    settings = PLAIN | {"data": TensorDataset(X, Y), "clients": 1}
    by_steps = play("steps", epochs=3, local_steps=6, **settings)
    assert bits(by_steps) == bits(play("epochs", epochs=2, **settings))


def test_an_own_augmentation_changes_training_alone():
    settings = PLAIN | {"data": TensorDataset(X, Y), "clients": 1, "lr": 0.3, "epochs": 3}
    assert play("run", augment=torch.neg, **settings).accuracy["post"] < 0.2


class Twice(Strategy):
    def aggregate(self, server, updates):
        total = sum(update.who.samples for update in updates)
        server.record("share", [update.who.samples / total for update in updates])


def test_reading_the_updates_twice_is_an_error_that_says_so():
    with pytest.raises(RunError, match=r"only once.*list\(updates\)"):
        play("run", strategy=Twice, **{"data.limit": 48})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"local-steps": 5, "epochs": 2}, "takes the place of `epochs`"),
        ({"optimizer": lambda parameters: None}, "trial step .* argument 'lr'"),
        ({"optimizer": torch.optim.Adam, "weight-decay": 0.1}, "set it there"),
        ({"augment": lambda: 0}, "trial step .* takes 0 positional"),
        ({"data": {"a": FRAME, "b": TensorDataset(X, Y)}}, "some of its parts are DataFrames"),
    ],
)
def test_own_parts_that_cannot_work_are_refused_before_any_work(settings, message):
    with pytest.raises(InputError, match=message):
        play("run", **settings)
    assert not Path("run").exists()


def test_the_fednova_example_is_fedavg_where_all_take_as_many_steps():
    settings = PLAIN | {"local-steps": 3, "epochs": 3, "momentum": 0, "schedule": "cosine"}
    nova = play("nova", strategy=f"{ROOT}/examples/fednova.py:FedNova", **settings)
    assert_close(weights(nova), weights(play("avg", **settings)))
