"""Frozen and tied weights, a final softmax, and what the FLOPs count."""

from pathlib import Path

import pytest
import torch
from kit import Tapped, assert_same, go_on, play, raises, weights
from torch import nn
from toys import network

import fedpeel
from fedpeel import InputError, Strategy
from fedpeel.trained import SavedRun

BRIEF = {"rounds": 2, "analysis.every": 0, "data.limit": 96}


class Adapted(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.base = nn.Sequential(nn.Flatten(), nn.Linear(192, 64), nn.BatchNorm1d(64))
        self.base.requires_grad_(False)
        self.head = nn.Linear(64, num_classes)

    def forward(self, x):
        return self.head(self.base(x))


class Reading(Strategy):
    """A user's hooks find a frozen weight in the module, and not in a message."""

    def receive(self, client):
        assert (
            "base.1.weight" in client.model.state_dict().keys() - client.received["weights"].keys()
        )
        super().receive(client)

    def aggregate(self, server, updates):
        updates = list(updates)
        assert all(set(at.payload["weights"]) == {"head.weight", "head.bias"} for at in updates)
        super().aggregate(server, iter(updates))


@pytest.mark.parametrize("strategy", ["fedavg", Reading])
def test_only_what_trains_travels_and_the_saved_model_is_whole(strategy):
    run = play("run", model=Adapted, strategy=strategy, epochs=5, **BRIEF)
    assert set(run.clients.bytes_up) == set(run.clients.bytes_down) == {4 * (64 + 1) * 4}
    start = SavedRun(run.path).site.make().state_dict()
    unchanged = {name for name, tensor in weights(run).items() if tensor.equal(start[name])}
    assert unchanged == {name for name in start if name.startswith("base.")}
    assert run.accuracy["post"] == run.accuracy["global"] > 0.7


def test_frozen_weights_from_init_reach_the_clients_and_outlast_a_resume():
    old = play("old", seed=1, **BRIEF)
    settings = BRIEF | {"init": "old", "freeze": ["fc1", "bn4"]}
    run = play("run", **settings)
    for name in ("fc1.weight", "bn4.running_var"):
        own = SavedRun(run.path).network("east").state_dict()
        assert own[name].equal(weights(old)[name])
    assert_same(go_on(play("halves", **settings | {"rounds": 1}).path, rounds=2), run)


class Nudging(Strategy):
    def train(self, client):
        client.model.fc1.weight.data += 1
        return super().train(client)


def test_a_method_that_changes_a_frozen_weight_is_stopped():
    with raises("strategy.changed-frozen", "fc1.weight"):
        play("run", strategy=Nudging, freeze=["fc1"], **BRIEF)


@pytest.mark.parametrize(
    ("strategy", "part"),
    [("fedas", "extractor"), ("fedbabu", "extractor"), ("fedrep", "head")],
)
def test_a_method_that_trains_a_frozen_part_by_itself_is_refused(strategy, part):
    with pytest.raises(InputError, match=f"{strategy} trains the {part} by itself"):
        play("run", strategy=strategy, freeze=[part])
    assert not Path("run").exists()


def test_a_head_that_is_tied_to_the_extractor_stays_with_each_client():
    tapped = Tapped()
    run = play("run", tapped, **{"model.tied": True}, strategy="fedper", **BRIEF)
    east, west = (SavedRun(run.path).network(name) for name in ("east", "west"))
    assert east.head.weight is east.relu5[1].weight
    assert not east.head.weight.equal(west.head.weight)
    assert not [up for *_, up in tapped.exchanges if "relu5.1.weight" in up["weights"]]


def test_a_tied_weight_travels_once():
    run = play("run", **{"model.tied": True}, **BRIEF)
    model = SavedRun(run.path).network()
    size = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    assert set(run.clients.bytes_up) == {size}


def ending_in(layer):
    return lambda num_classes, input_shape: network(num_classes, input_shape).append(layer)


def test_a_final_softmax_is_not_applied_twice():
    soft, plain = play("soft", model=ending_in(nn.Softmax(1)), **BRIEF), play("plain", **BRIEF)
    assert list(soft.clients.loss) == pytest.approx(list(plain.clients.loss), rel=1e-3)
    assert "ends in a softmax" in " ".join(soft.summary["notes"])
    x = torch.randn(3, 3, 8, 8)
    expected = fedpeel.load(plain.path)(x).softmax(1)
    torch.testing.assert_close(fedpeel.load(soft.path)(x).softmax(1), expected, atol=1e-3, rtol=0)


def test_a_final_sigmoid_on_several_classes_is_refused():
    with raises("model.wrong-output", "ends in a sigmoid"):
        play("run", model=ending_in(nn.Sigmoid()), **BRIEF)


class Sequences(nn.Module):
    """Over the 24 rows of a picture."""

    def __init__(self, num_classes, kind="LSTM"):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 8), nn.Linear(32, num_classes)
        self.memory = getattr(nn, kind)(8, 32, batch_first=True)

    def forward(self, x):
        return self.head(self.memory(self.stem(x.flatten(1, 2)))[0][:, -1])


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_recurrent_layer_is_counted_and_analysed(kind, gates):
    run = play("run", model={"name": Sequences, "kind": kind}, rounds=1)
    forward = 2 * (24 * gates * 32 * (8 + 32) + 32 * 4)
    expected = 3 * forward + 2 * (2 * 24 * 8 * 8)  # the stem's input takes no gradient
    assert list(run.clients.flops / run.clients.train_samples) == pytest.approx(
        [expected] * 3, rel=0.02
    )
    assert (set(run.layers.layer), run.summary["notes"]) == ({"memory", "head"}, [])


class Unusual(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.stem, self.pair = nn.Linear(192, 8), nn.Bilinear(8, 8, 8)
        self.head = nn.Linear(8, num_classes)

    def forward(self, x):
        hidden = self.stem(x.flatten(1))
        return self.head(self.pair(hidden, torch.fft.fft(hidden).real))


def test_what_is_neither_counted_nor_analysed_is_named():
    notes = " ".join(play("run", model=Unusual, rounds=1, lr=1e-4).summary["notes"])
    assert "The layer analysis leaves out pair." in notes
    assert "FLOPs leave out fft" in notes
    assert "trilinear" in notes


def test_the_analysed_layers_can_be_chosen():
    run = play("run", rounds=1, analysis={"layers": ["conv3", "head"]})
    assert list(run.layers.layer.unique()) == ["conv3", "head"]
    with pytest.raises(InputError, match="no layer that can be analysed"):
        play("first", analysis={"layers": ["conv1"]})
