"""Flower's strategies, against themselves when they are called by hand."""

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from kit import Tapped, assert_same, bits, go_on, play, raises, same_tensors, weights
from literal import brief
from torch.testing import assert_close

from fedpeel import InputError

SIZES = {"partition": "dirichlet", "clients": 4}


class Nodes:
    def get_node_ids(self):
        return [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (flower.FedAdam, {"eta": 0.02}),
        (flower.FedAvgM, {"server_momentum": 0.7}),
        (flower.FedMedian, {}),
        (flower.Krum, {}),
        (flower.QFedAvg, {"client_learning_rate": 0.05}),
    ],
)
def test_it_computes_what_one_living_flower_strategy_does_even_across_a_resume(cls, arguments):
    grid, name = Tapped(), f"flwr.serverapp.strategy:{cls.__name__}"
    small = {"model": "mlp", "model.widths": [16, 8], "evaluate.every": 9, "analysis.every": 9}
    play("run", grid, strategy={"name": name, **arguments}, rounds=2, **SIZES | small)
    run = go_on("run", grid, rounds=3)
    living, arrays = cls(**arguments), ArrayRecord(grid.exchanges[0][1]["weights"])
    rows = run.clients.set_index(["round", "client"])
    for round in (1, 2, 3):
        messages = living.configure_train(round, arrays, ConfigRecord(), Nodes())
        answers = [(request, up) for request, _, up in grid.exchanges if request.round == round]
        replies = []
        for message, (request, up) in zip(messages, answers, strict=True):
            row = rows.loc[round, request.client]
            metrics = MetricRecord(
                {"num-examples": int(row.train_samples), "train_loss": float(row.loss)}
            )
            content = RecordDict({"arrays": ArrayRecord(up["weights"]), "metrics": metrics})
            replies.append(Message(content, reply_to=message))
        arrays, _ = living.aggregate_train(round, replies)
    assert_close(weights(run), dict(arrays.to_torch_state_dict()), check_dtype=False)
    assert {tensor.dtype for tensor in weights(run).values()} == {torch.float32}
    assert not run.layers.empty


def test_flowers_fedprox_gets_its_proximal_term_and_counters_stay_integers():
    theirs = weights(brief("theirs", strategy=flower.FedProx(proximal_mu=2.0)))
    ours = weights(brief("ours", strategy={"name": "fedprox", "mu": 2.0}))
    assert_close(theirs, ours, atol=1e-4, rtol=1e-3)
    assert not theirs["head.weight"].allclose(weights(brief("plain"))["head.weight"], atol=1e-3)


def test_flowers_own_sampling_follows_the_seed():
    half = {"strategy": {"name": flower.FedAvg, "fraction_train": 0.5}, "rounds": 4, **SIZES}
    run = brief("first", **half)
    assert_same(run, brief("second", **half))
    assert run.clients.groupby("round").size().tolist() == [2] * 4
    assert run.clients.client.nunique() > 2


class Halving(flower.FedAvg):
    def __init__(self, factor: float = 0.5, **others):
        super().__init__(**others)
        self.factor = factor

    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] *= self.factor
        return super().configure_train(server_round, arrays, config, grid)


def test_a_subclass_has_settings_and_a_config_that_lasts():
    strategy = {"name": Halving, "factor": 0.25, "min_train_nodes": 3, "config": {"lr": 0.2}}
    brief("theirs", strategy=strategy, rounds=1, lr=7)
    ours = brief("ours", lr=0.05, schedule={"name": "decay", "gamma": 0.25})
    assert_close(weights(go_on("theirs", rounds=2)), weights(ours), atol=1e-4, rtol=1e-3)


class Hoarding(flower.FedAvg):
    def __init__(self):
        super().__init__()
        self.rounds = iter(range(1, 100))

    def aggregate_train(self, server_round, replies):
        assert next(self.rounds) == server_round
        return super().aggregate_train(server_round, replies)


def test_a_state_that_cannot_be_saved_stays_alive_and_is_never_resumed():
    run = brief("run", strategy=Hoarding)
    assert run.summary["status"] == "finished"
    assert "cannot be resumed" in run.summary["notes"][0]
    with pytest.raises(InputError, match="cannot be resumed: the strategy's `rounds`"):
        go_on("run", rounds=4)


class Demanding(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["distil"] = True
        return super().configure_train(server_round, arrays, config, grid)


@pytest.mark.parametrize(
    ("strategy", "code", "named"),
    [
        (Demanding, "strategy.flower-unsupported", "distil"),
        (flower.FedXgbBagging, "strategy.flower-unsupported", "XGBoost"),
        ("flwr.server.strategy:FedAvg", "strategy.flower-unsupported", "flwr.serverapp.strategy"),
        (
            {"name": flower.FedAvg, "min_available_nodes": 9},
            "strategy.flower-too-few-clients",
            "min-available-nodes",
        ),
        (lambda: 3, "strategy.not-a-strategy", "lambda"),
        ({"name": flower.FedAdam, "etta": 1}, "settings.unknown-key", "`strategy.eta`"),
        ({"name": flower.FedAdam, "rule": "l-dawa"}, "settings.unknown-key", "`strategy.rule`"),
        (flower.QFedAvg, "settings.invalid", "`strategy.client-learning-rate`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_a_run_exists(strategy, code, named, tmp_path):
    with raises(code, named):
        play("run", strategy=strategy)
    assert not (tmp_path / "run/experiment.toml").exists()


def test_a_negative_variance_stops_the_run_and_names_the_cure():
    with raises("strategy.negative-variance", "strategy.private=norm"):
        play("run", strategy={"name": flower.FedAdam, "eta": 5})


@pytest.mark.parametrize("side", ["ServerSide", "ClientSide"])
def test_privacy_clips_adds_noise_that_no_seed_repeats_and_turns_the_analysis_off(side):
    def private(out, grid=None, **own):
        cls = getattr(flower, f"DifferentialPrivacy{side}FixedClipping")
        strategy = {"name": cls, "clipping_norm": 0.01, "num_sampled_clients": 3}
        return play(out, grid, model="mlp", rounds=1, **{"strategy": strategy} | own)

    def flat(tensors):
        return torch.cat([tensors[name].flatten() for name in sorted(tensors)])

    grid, noisy = Tapped(), {"strategy.noise_multiplier": 3}
    clipped = weights(private("clipped", grid, **{"strategy.noise_multiplier": 0}))
    assert 0.002 < (flat(clipped) - flat(grid.exchanges[0][1]["weights"])).norm() < 0.01001
    first, second = private("first", **noisy), private("second", analysis={"every": 1}, **noisy)
    assert float((flat(weights(first)) - flat(clipped)).std()) == pytest.approx(0.01, rel=0.05)
    assert not same_tensors(weights(first), weights(second))
    assert (first.layers.empty, second.layers.empty) == (True, False)


@pytest.mark.parametrize("side", ["ServerSide", "ClientSide"])
def test_an_adaptive_clipping_norm_survives_a_resume(side):
    cls = getattr(flower, f"DifferentialPrivacy{side}AdaptiveClipping")
    own = {"noise_multiplier": 0, "num_sampled_clients": 3, "clipped_count_stddev": 0}
    settings = {"strategy": {"name": cls, "inner": flower.FedMedian, **own}, "model": "mlp"}
    brief("stopped", rounds=1, **settings)
    whole = brief("whole", rounds=3, **settings)
    assert bits(go_on("stopped", rounds=3)) == bits(whole)
    settings["strategy"]["clip_norm_lr"] = 1e-9
    assert not same_tensors(weights(brief("fixed", rounds=3, **settings)), weights(whole))


def test_under_flowers_noise_every_client_weighs_the_same():
    wrapper = {"name": flower.DifferentialPrivacyServerSideFixedClipping, "num_sampled_clients": 3}
    wrapper |= {"clipping_norm": 100, "noise_multiplier": 1e-12}
    runs = (
        play(out, strategy=strategy, model="mlp", rounds=1, analysis={"every": 0})
        for out, strategy in (("wrapped", wrapper), ("equal", "fairavg"))
    )
    torch.testing.assert_close(*map(weights, runs))
