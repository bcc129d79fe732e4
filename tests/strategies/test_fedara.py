import pytest
import torch
from kit import Tapped, personal_model, play, raises, same_tensors, weights
from literal import brief, samples
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import fedpeel
from fedpeel import InputError
from fedpeel.models import Models, ModelSettings, lowrank, select
from fedpeel.randomness import seeded
from fedpeel.strategies import FedARA
from fedpeel.strategies.submodels import budgets
from fedpeel.trees import size_in_bytes


def cnn1(ratio):
    model = Models(ModelSettings(name="cnn1"), 100, (3, 32, 32))()
    return lowrank.factorise(model, lowrank.ranks(model, ratio), fill=False)


@pytest.mark.parametrize(
    ("ratio", "parameters", "megabytes"),
    [
        (1, 2_666_648, 9.99),
        (0.5, 1_808_448, 6.71),
        (0.35, 1_282_068, 4.69),
        (0.25, 931_148, 3.36),
        (0.15, 580_228, 2.02),
    ],
)
def test_table_14(ratio, parameters, megabytes):
    model = cnn1(ratio)
    assert budgets.parameters(model) == parameters
    upload = {name: model.state_dict()[name] for name in select(model, ("extractor",))}
    assert size_in_bytes(upload) / 2**20 == pytest.approx(megabytes, abs=0.015)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(6, 5), (2, 6)),
        (lambda: nn.Conv1d(3, 4, 3, stride=2), (2, 3, 9)),
        (lambda: nn.Conv2d(3, 4, (3, 2), (2, 1), (1, 2), (1, 2)), (2, 3, 9, 8)),
        (
            lambda: nn.Conv2d(3, 4, 3, padding="same", padding_mode="reflect", bias=False),
            (2, 3, 6, 6),
        ),
        (lambda: nn.Conv3d(2, 3, 2, padding=1), (2, 2, 4, 4, 4)),
        (lambda: nn.Conv2d(3, 4, 1, stride=(3, 2)), (2, 3, 7, 7)),
        (lambda: nn.Conv2d(3, 4, 1, stride=2, padding=1), (2, 3, 6, 6)),
    ],
)
def test_factors_compute_the_layer_whose_weight_is_their_product(layer, shape):
    with seeded("factors"):
        model, inputs = nn.Sequential(layer()), torch.randn(shape)
    whole = model[0]
    assert_close(lowrank.product(*lowrank.split(whole.weight)), whole.weight, atol=1e-5, rtol=0)
    thin = lowrank.factorise(model, {"0": 2})[0]
    whole.weight.data = thin.weight.detach()
    assert_close(thin(inputs), whole(inputs))
    expected = torch.autograd.grad(thin.weight.square().sum(), [thin.first, thin.second])
    assert_close(thin.norm_gradients(), expected)


def test_at_full_rank_and_without_its_terms_it_is_fedper_and_each_term_acts():
    def ara(out, **own):
        return brief(out, strategy={"name": "fedara", **own})

    plain, fedper = (
        ara("plain", ratios=1, frobenius=0, lambda_=0),
        brief("fedper", strategy="fedper"),
    )
    assert same_tensors(personal_model(plain, "west"), personal_model(fedper, "west"))
    usual = weights(ara("usual", ratios=0.3))
    for off in ("frobenius", "lambda_"):
        assert not same_tensors(weights(ara(off, ratios=0.3, **{off: 0})), usual)


def test_plain_rounds_have_neither_term_and_put_the_ramp_back():
    def ara(out, rounds, **own):
        return weights(brief(out, strategy={"name": "fedara", "ratios": 0.3, **own}, rounds=rounds))

    assert same_tensors(ara("late", 1, plain_rounds=1), ara("never", 1, frobenius=0, lambda_=0))
    # In round 2, λ_t is 8 · 1/4 and 2 · 1/1.
    slow = ara("slow", 2, plain_rounds=1, lambda_=8, warm_up=4)
    assert same_tensors(slow, ara("quick", 2, plain_rounds=1, lambda_=2, warm_up=1))
    assert not same_tensors(slow, ara("without", 2, plain_rounds=1, lambda_=0))


def test_the_authors_start_is_a_product_of_two_kaiming_factors():
    def built(**own):
        return Models(ModelSettings(name="cnn1", **own), 10, (3, 32, 32))()

    usual, model = built(), built(initial_rank=0.15)
    # Each entry sums `rank` products of variance 2 / fan-in · 2 / rank.
    for layer, rank, fan_in in ((model.fc1, 120, 800), (model.fc2, 75, 2000)):
        assert torch.linalg.matrix_rank(layer.weight) == rank
        assert layer.weight.var().item() == pytest.approx(4 / fan_in, rel=0.03)
        assert layer.bias.abs().max().item() == pytest.approx(rank**-0.5, rel=0.03)
    assert model.conv2.weight.var().item() == pytest.approx(4 / (16 * 5), rel=0.1)
    assert model.conv1.weight.equal(usual.conv1.weight)
    assert model.head.weight.equal(usual.head.weight)
    assert built(initial_rank=0.15, initial_whole="conv2").conv2.weight.equal(usual.conv2.weight)
    family = Models(ModelSettings(name="cnn1-5", initial_rank=0.15), 10, (3, 32, 32))
    assert family("cnn1").fc1.weight.equal(model.fc1.weight)
    for wrong in ({"initial-whole": "fc1"}, {"initial-rank": 0.1, "weights": "default"}):
        with pytest.raises(InputError, match="initial-rank"):
            ModelSettings.from_table({"name": "resnet18", **wrong})


class Amplifying(nn.Module):
    """A layer whose output is as large as that of an untrained deep ResNet, before BatchNorm."""

    def forward(self, inputs):
        return 1e6 * inputs


def amplified():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(192, 8), Amplifying(), nn.BatchNorm1d(8), nn.Linear(8, 4)
    )


@pytest.mark.parametrize("model", ["mlp", "cnn", "cnn5", "small-convnet", amplified])
def test_by_default_the_anchors_are_of_the_features_size_and_their_term_counts(model, monkeypatch):
    seen, anchored = [], FedARA._anchored

    def watched(self, pull, anchors, step):
        features, own = step.features.detach(), anchors[step.batch.labels]
        seen.append((own.norm() / features.norm(), 2 * (features - own).square().mean()))
        return anchored(self, pull, anchors, step)

    monkeypatch.setattr(FedARA, "_anchored", watched)
    size = {} if model is amplified else {"data": "demo", "data.size": 16}
    brief("run", strategy="fedara", model=model, rounds=1, batch_size=32, **size)
    ratio, term = seen[0]
    assert 0.3 < ratio < 1.1
    assert 0.05 < term < 5  # the cross-entropy starts near 2


@pytest.mark.usefixtures("undrawn")
def test_on_a_table_too_a_comparison_gives_fedara_its_rivals_start():
    settings = {"data": samples, "data.leaks": "allow", "rounds": 1, "analysis.every": 0}
    for strategies, rank in ((["fedara"], 0.15), (["fedara", "local"], 0)):
        found = fedpeel.compare(strategy=strategies, engine="inline", run_reports=False, **settings)
        model = found.runs[0].settings["model"]
        assert (model["name"], model["initial-rank"]) == ("mlp", rank)


def test_a_round_is_its_literal_transcription_and_no_anchor_or_head_travels():
    x = torch.randn(12, 8, generator=torch.Generator().manual_seed(0))
    y, owners = torch.arange(12) % 2, {"a": slice(0, 4), "b": slice(4, 12)}
    rows = [(x[at], y[at], "ab"[at >= 4]) for at in range(12)]
    grid, ranks = Tapped(), {"a": 3, "b": 1}
    strategy = {
        "name": "fedara",
        "ratios": [0.375, 0.125],
        "lambda": 4,
        "warm_up": 2,
        "frobenius": 0.1,
    }
    settings = {
        "model": {"name": "mlp", "widths": 8, "initial-rank": 0},
        "rounds": 1,
        "epochs": 2,
        "momentum": 0,
        "lr": 0.1,
        "data.leaks": "allow",
    }
    run = play(
        "run",
        grid,
        data=lambda: {"train": rows, "test": rows},
        strategy=strategy | {"frobenius_every": 1},
        **settings,
    )
    start = Models(ModelSettings(name="mlp", widths=8), 2, (8,))().state_dict()
    u, s, vt = torch.linalg.svd(start["fc1.weight"])
    total = 0
    for name, own in owners.items():
        root = s[: ranks[name]].sqrt()
        w = start | {"U": u[:, : ranks[name]] * root, "V": root[:, None] * vt[: ranks[name]]}

        def features(w, own=own):
            return (x[own] @ (w["U"] @ w["V"]).T + w["fc1.bias"]).relu()

        anchors = torch.stack([features(w)[y[own] == label].mean(0) for label in (0, 1)])

        def loss(w, own=own, anchors=anchors, features=features):
            task = cross_entropy(features(w) @ w["head.weight"].T + w["head.bias"], y[own])
            pull = (features(w) - anchors[y[own]]).square().mean()
            return task + 4 / 2 * pull + 0.1 * (w["U"] @ w["V"]).square().sum()

        for _ in range(2):
            gradient = torch.func.grad(loss)(w)
            w = {key: w[key] - 0.1 * gradient[key] for key in w}
        total = total + len(y[own]) / 12 * w["U"] @ w["V"]
    assert_close(weights(run)["fc1.weight"], total)
    for _, down, up in grid.exchanges:
        assert list(down) == list(up) == ["weights"]
        assert set(down["weights"]) == set(up["weights"]) == {"fc1.first", "fc1.second", "fc1.bias"}
    assert run.clients.bytes_up.tolist() == [4 * (16 * rank + 8) for rank in (3, 1)]


def test_an_occasional_frobenius_gradient_agrees_with_one_at_every_step():
    def trained(out, **own):
        strategy = {"name": "fedara", "ratios": 0.25, **own}
        settings = {"model": "mlp", "rounds": 1, "epochs": 25, "lr": 0.005, "momentum": 0}
        return weights(play(out, strategy=strategy, analysis={"every": 0}, **settings))[
            "fc1.weight"
        ]

    exact, without = trained("exact", frobenius_every=1), trained("without", frobenius=0)
    assert (trained("usual") - exact).norm() < 0.1 * (without - exact).norm()


def test_resnets_of_different_rank_line_up_in_the_analysis():
    settings = {"model": "resnet6", "rounds": 1, "analysis.every": 1}
    run = brief("run", strategy={"name": "fedara", "ratios": [1, 0.2]}, **settings)
    assert run.layers.groupby("depth").layer.nunique().tolist() == [1] * 6
    assert run.layers.groupby("client").size().nunique() == 1
    full, thin, _ = run.clients.itertuples()
    assert (thin.bytes_up < full.bytes_up / 2, thin.flops < full.flops) == (True, True)


def test_a_budget_gets_the_highest_ratio_that_fits():
    model = cnn1(1)
    assert budgets.highest_ratio(model, (), budgets.parameters, 931_148) == 0.25
    assert budgets.highest_ratio(model, (), budgets.parameters, 931_147) == 0.24
    run = brief("run", strategy={"name": "fedara", "flops": [1e9, 3e4]}, model="mlp", rounds=1)
    first, second, third = run.metrics.query("metric == 'rank-ratio'").value
    assert first == third == 1 > second
    with raises("strategy.budget-too-small", "budget of 10"):
        play("poor", strategy={"name": "fedara", "parameters": 10})


def test_a_family_serves_the_methods_that_can_take_one():
    family = {"name": "low-rank", "base": "mlp", "ratios": [1, 0.1]}
    run = play("run", strategy="fedproto", model=family, rounds=1)
    assert "fc1.weight" in personal_model(run, "east")
    assert personal_model(run, "north")["fc1.first"].shape == (13, 192)
    with pytest.raises(InputError, match=r"fedavg needs one for all.*local.*fedar.*fedproto"):
        play("refused", model="htfe2")
