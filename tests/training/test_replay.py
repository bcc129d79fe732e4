"""Replayed steps against eager ones, on a stand-in for CUDA's graphs and streams."""

import random
from unittest.mock import patch

import graphs
import numpy as np
import pytest
import torch
from graphs import stand_in_graphs
from hypothesis import given
from hypothesis import strategies as st
from kit import Tapped, assert_same, bits, go_on, play
from torch import nn
from toys import Census, Faulty

import fedpeel
from fedpeel import Strategy
from fedpeel.client import scoring_graphs, self_check
from fedpeel.strategies import STRATEGIES, FedARA, FedProx
from fedpeel.testing.device import stand_in_device
from fedpeel.training import batches, optimizers, replay
from fedpeel.transport.engines.pool import dealt

# Three clients of 60 samples: seven batches of 8, of which the last has 12.
BRIEF = {"rounds": 2, "batch-size": 8, "evaluate.every": 2, "analysis.every": 0}
# On the stand-in a step's time follows its number of operations, so most tests take few layers.
BUILT_IN = {"model": {"name": "mlp", "widths": [32, 16]}}
CONVNET = {"model": {"name": "convnet", "widths": [6, 6, 8, 16, 12]}}


def shallow():
    """A user's model, with BatchNorm and dropout."""
    stem = nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.Flatten()
    return nn.Sequential(*stem, nn.Linear(36, 16), nn.Dropout(0.1), nn.Linear(16, 4))


def both_ways(device="cpu", scoring=False, **settings):
    """Return the run with graphs, which must equal the one without, and the stand-in's counts."""
    settings = BRIEF | {"model": shallow} | settings | {"device": device}
    eager = play("eager", **settings)
    most = patch.object(scoring_graphs, "_MOST_GRAPHS", 64 if scoring else 0)
    with stand_in_graphs(device) as counts, most:
        run = play("replayed", **settings)
    assert bits(run) == bits(eager)
    for column in ("status", "loss", "flops"):
        assert run.clients[column].equals(eager.clients[column])
    return run, counts


def test_the_stand_in_runs_nothing_in_a_capture_and_no_python_in_a_replay():
    total, calls = torch.zeros(2), []

    def step():
        calls.append(1)
        total.add_(torch.rand(2).mul(0) + len(calls))

    state = torch.get_rng_state()
    replayed = graphs._Stream().capture(step)
    assert (total.tolist(), torch.get_rng_state().equal(state)) == ([0, 0], True)
    replayed(), replayed(), replayed()
    assert (total.tolist(), calls) == ([3, 3], [1])


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "fedprox"} | CONVNET,
        {"strategy": "scaffold", "epochs": 3},
        {"strategy": {"name": "l-dawa", "rule.warm-up": 0}},
        {"strategy": "fedfip"} | CONVNET,
        {"strategy": {"name": "fedara", "frobenius-every": 4}, "epochs": 2},
        {"strategy": {"name": "fedar", "encoder": "random", "size": 32}} | CONVNET,
        {"strategy": {"name": "fedar", "encoder": "random", "size": 32, "pool": True}} | CONVNET,
        {"task": "simclr"} | CONVNET,
        {"task": {"name": "simclr", "one-way": True, "wide-blur": True, "views-apart": True}},
        {"task.loss": "class-weighted", "partition": "dirichlet", "clients": 3},
        {"augment": ["flip", "crop", "rotate"], "clip": 0.5, "weight-decay": 0.01},
        {"schedule": "cosine", "rounds": 3},
        {"strategy": "fedrep"},
        {"precision": "bf16"} | CONVNET,
    ],
    ids=str,
)
def test_built_in_steps_are_replayed_to_the_eager_bits(settings):
    run, counts = both_ways(**BUILT_IN | settings)
    assert counts["replays"] >= 24
    assert run.summary["notes"] == []


def test_fused_adamw_is_replayed_and_starts_afresh_for_each_client(monkeypatch):
    monkeypatch.setattr(optimizers, "can_fuse", lambda _: True)
    _, counts = both_ways(**BUILT_IN, optimizer="adamw", lr=0.001, streams=1)
    assert counts["captures"] == 2


@pytest.mark.parametrize(
    ("strategy", "captures", "replays"),
    [
        ("fedavg", 2, 6 * 7),  # one graph for each size of batch
        ("fedprox", 2, 6 * 7),  # what it has received lies at fixed addresses
        ("scaffold", 2, 6 * 7),  # and so does its state
        ("fedsr", 6, 6 * 5),  # one for each fit, which leaves its first and last steps eager
    ],
)
def test_a_graph_serves_the_next_client_if_its_step_holds_nothing_of_this_one(
    strategy, captures, replays
):
    _, counts = both_ways(**BUILT_IN, strategy=strategy, streams=1)
    assert counts == {"captures": captures, "replays": replays}


@pytest.mark.parametrize(
    "strategy", [name for name, cls in STRATEGIES.entries.items() if cls.steady_step]
)
def test_a_method_that_declares_a_steady_step_has_the_eager_bits_from_few_graphs(strategy):
    model = CONVNET if strategy == "fedfa" else BUILT_IN  # FedFA works on feature maps
    run, counts = both_ways(**model, strategy=strategy, streams=1, rounds=4, fraction=0.7)
    assert (run.summary["notes"], counts["captures"] <= 6) == ([], True)


@pytest.mark.parametrize("optimizer", [{}, {"optimizer": "adamw", "lr": 0.001}], ids=str)
def test_a_schedule_changes_the_rate_of_a_fused_optimiser_without_a_capture(optimizer, monkeypatch):
    monkeypatch.setattr(optimizers, "can_fuse", lambda _: True)
    run, counts = both_ways(**BUILT_IN | optimizer, schedule="cosine", rounds=3, streams=1)
    assert counts["captures"] == 2
    monkeypatch.setattr(optimizers, "can_fuse", lambda _: False)
    unfused = play("unfused", **BRIEF | BUILT_IN | optimizer | {"schedule": "cosine", "rounds": 3})
    assert run.clients.loss.tolist() == pytest.approx(unfused.clients.loss.tolist(), rel=0.02)


def test_scoring_and_the_layer_analysis_are_replayed_to_the_eager_numbers():
    measured = {"evaluate.every": 1, "analysis.every": 1, "rounds": 3, "streams": 1}
    run, counts = both_ways(scoring=True, **CONVNET | measured)
    assert counts["captures"] == 2 + 3  # and one for each client's test split
    assert counts["replays"] == 9 * 7 + 3 * 4  # not its first pass, nor that of the check
    assert_same(run, fedpeel.Run("eager"))


@pytest.mark.parametrize("on_disk", [False, True])
def test_an_epoch_that_is_staged_in_parts_has_the_same_batches(on_disk, monkeypatch):
    monkeypatch.setattr(replay, "_STAGED_BATCHES", 3)
    monkeypatch.setattr(batches, "MOST_RESIDENT_BYTES", 0 if on_disk else 2**30)
    _, counts = both_ways(**BUILT_IN, partition="dirichlet", clients=5, epochs=2)
    assert counts["replays"] > 50


def test_graphs_false_captures_nothing_and_a_resume_may_change_it():
    with stand_in_graphs() as counts:
        play("run", **BRIEF | BUILT_IN, graphs=False)
        assert not counts
        run = go_on("run", rounds=4, graphs=True, streams=2)
    assert counts["replays"]
    assert_same(run, play("plain", **BRIEF | BUILT_IN | {"rounds": 4}))


class Harmless(FedProx):
    def loss(self, step):
        return super().loss(step) + 0.01 * step.features.square().mean()


@pytest.mark.parametrize("strategy", ["fedavg", Harmless, Census])
def test_a_users_code_is_replayed_and_passes_the_check(strategy):
    run, counts = both_ways(strategy=strategy, streams=1)
    assert counts["replays"] >= 6 * 5
    assert run.summary["notes"] == []


class CountsInState(Strategy):
    def train(self, client):
        client.state["steps"] = 0
        update = super().train(client)
        client.state = {"steps": torch.tensor(client.state["steps"])}
        return update

    def gradients(self, step):
        step.client.state["steps"] += 1


class CountsInAClosure(Strategy):
    def train(self, client):
        seen = []
        client.fit(loss=lambda step: seen.append(1) or step.task_loss)
        return {"weights": {at: w / len(seen) for at, w in self.weights(client.modules).items()}}


class WeighsByItsCount(Strategy):
    """In round 1 the count has no effect, so a check of that round's result could not see it."""

    def train(self, client):
        seen = []

        def loss(step):
            seen.append(1)
            return step.task_loss * (1 + (client.round - 1) * len(seen) / 10)

        client.fit(loss=loss)
        return {"weights": self.weights(client.modules)}


class CountsFromRoundTwo(CountsInState):
    def loss(self, step):
        return step.task_loss if step.client.round == 1 else step.task_loss + step.output.mean()

    def gradients(self, step):
        step.client.state["steps"] += step.client.round - 1


class RebindsATensor(Strategy):
    def train(self, client):
        client.state["sum"] = torch.zeros(())
        return super().train(client)

    def gradients(self, step):
        step.client.state["sum"] = step.client.state["sum"] + step.task_loss


class BranchesOnTheIndex(Strategy):
    def loss(self, step):
        return step.task_loss * (2 if step.index == 1000 else 1)


class Gambles(Strategy):
    source: str = "python"

    def loss(self, step):
        draw = random.random() if self.source == "python" else np.random.rand()
        return step.task_loss * (2 if draw < 1e-9 else 1)


class ReadsTheLoss(Strategy):
    def loss(self, step):
        return step.task_loss * (2 if step.task_loss > 100 else 1)


class Masks(Strategy):
    def loss(self, step):
        return step.task_loss + step.output[step.batch.labels > 0].sum() / 100


class OwnARA(FedARA):
    pass


@pytest.mark.parametrize(
    ("strategy", "reason"),
    [
        (CountsInState, "gave another result"),
        (CountsInAClosure, "gave another result"),
        (CountsFromRoundTwo, "gave another result"),
        (RebindsATensor, "replaces a tensor"),
        (WeighsByItsCount, "differs from the one before it"),
        (BranchesOnTheIndex, "reads `step.index`"),
        (OwnARA, "reads `step.index`"),
        (Gambles(), "draws random numbers in Python or NumPy"),
        (Gambles(source="numpy"), "draws random numbers in Python or NumPy"),
        (ReadsTheLoss, "reads a value back"),
        (Masks, "indexes by a mask"),
    ],
)
def test_what_python_decides_in_a_step_is_never_frozen_and_is_named_once(strategy, reason, capsys):
    run, _ = both_ways(strategy=strategy, rounds=3)
    (note,) = run.summary["notes"]
    assert reason in note
    assert capsys.readouterr().out.count("without CUDA graphs") == 1


def test_the_check_is_what_saves_a_hook_that_counts(monkeypatch):
    monkeypatch.setattr(self_check, "_distance", lambda *_: 0)
    with pytest.raises(AssertionError):
        both_ways(strategy=CountsInState)


def test_a_users_model_is_checked_too():
    class Annealed(nn.Linear):
        def forward(self, inputs):
            factor = np.random.rand() if self.training else 1
            return super().forward(inputs.flatten(1)) * factor

    run, counts = both_ways(model=lambda: Annealed(192, 4))
    assert not counts
    assert "draws random numbers" in run.summary["notes"][0]


def test_a_step_that_works_on_the_cpu_beside_a_device_runs_eagerly():
    class DrawsOnTheHost(Strategy):
        def loss(self, step):
            return step.task_loss * torch.rand(()).to(step.task_loss.device)

    with stand_in_device() as device:
        run, counts = both_ways(device, strategy=DrawsOnTheHost, model="mlp", rounds=1)
    assert not counts
    assert "works on the CPU (rand)" in run.summary["notes"][0]


@pytest.mark.parametrize("streams", [1, 3])
def test_a_capture_that_fails_halfway_costs_no_bit(streams, monkeypatch):
    def capture(self, step):
        step()
        raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(graphs._Stream, "capture", capture)
    run, _ = both_ways(**BUILT_IN, strategy="scaffold", streams=streams)
    assert "cannot be captured (RuntimeError: operation failed" in run.summary["notes"][0]


def test_as_many_clients_train_at_once_as_there_are_streams():
    events = []

    class Told(Strategy):
        def train(self, client):
            events.append(1)
            return super().train(client)

        def check(self, server, sent, update):
            events.append(-1)

    settings = {
        "strategy": Told,
        "model": shallow,
        "analysis.every": 0,
        "clients": 6,
        "rounds": 3,
        "graphs": False,
    }
    with stand_in_graphs():
        run = play("run", Tapped(), **settings, streams=3)
    assert events[:2] == [1, -1]  # the first client shows how much memory one takes
    assert list(np.cumsum(events[-12:])) == [1, 2, 3, 2, 3, 2, 3, 2, 3, 2, 1, 0]
    assert_same(run, play("plain", **settings))


@pytest.mark.parametrize("fault", ["raise", "nan", "hang"])
def test_a_client_that_fails_on_one_stream_costs_the_others_nothing(fault):
    run, _ = both_ways(strategy=Faulty(fault=fault), streams=3, rounds=3, timeout=4)
    assert list(run.clients.query("status != 'ok'").client) == ["north"]


@given(st.integers(0, 40), st.integers(1, 4), st.integers(1, 8))
def test_rays_workers_get_each_message_once_and_no_more_than_their_streams(count, workers, streams):
    groups = dealt(list(range(count)), workers, streams)
    assert sorted(each for group in groups for each in group) == list(range(count))
    assert all(0 < len(group) <= streams for group in groups)
    assert [group[0] for group in groups[:workers]] == list(range(min(count, workers)))


@pytest.mark.parametrize("deterministic", [True, False])
def test_an_operation_without_a_deterministic_kernel_is_named_once(deterministic):
    modes = set()

    class Scatters(Strategy):
        def loss(self, step):
            modes.add(torch.are_deterministic_algorithms_enabled())
            step.output.detach().clone().put_(step.batch.labels, step.output.detach()[:, 0])
            return step.task_loss

    with stand_in_device() as device:
        settings = {"model": "mlp", "data.limit": 48, "deterministic": deterministic}
        run = play("run", strategy=Scatters, device=device, **BRIEF | settings)
    expected = ["put_ has no deterministic kernel"] if deterministic else []
    assert [note[:32] for note in run.summary["notes"]] == expected
    assert modes == {deterministic}
    assert not torch.are_deterministic_algorithms_enabled()


def test_autos_probes_and_changing_rates_have_the_eager_bits():
    strategy = {"name": "auto", "choose-lr": True}
    run, counts = both_ways(**BUILT_IN, strategy=strategy, streams=1, rounds=3)
    assert (run.summary["notes"], counts["replays"] > 0) == ([], True)
