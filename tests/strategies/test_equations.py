"""Each method against a literal, slow transcription of its definition."""

import pytest
import torch
from kit import Tapped, bits, personal_model, play, same_tensors, weights
from literal import (
    LR,
    SHAPES,
    SIZES,
    START,
    X,
    Y,
    brief,
    descend,
    features,
    mean,
    pooled_means,
    pulled,
    run,
    samples,
    task_loss,
)
from torch import nn
from torch.testing import assert_close

from fedpeel import Strategy


@pytest.mark.parametrize(("strategy", "mu"), [("fedavg", 0), ({"name": "fedprox", "mu": 0.7}, 0.7)])
def test_fedavg_and_fedprox(strategy, mu):
    g = START
    for _ in range(2):
        g = mean({name: descend(g, pulled(name, g, mu)) for name in SIZES})
    assert_close(weights(run(strategy)), g)


def test_local():
    result = run("local")
    for name in SIZES:
        assert_close(personal_model(result, name), descend(START, pulled(name, START, 0), steps=6))
    assert not (result.path / "model.safetensors").exists()
    assert result.summary["bytes_up"] == result.summary["bytes_down"] == 0


def test_fedper():
    own = dict.fromkeys(SIZES, START)
    for _ in range(2):
        own = {name: descend(own[name], pulled(name, START, 0)) for name in SIZES}
        body = {key: value for key, value in mean(own).items() if key.startswith("body")}
        own = {name: own[name] | body for name in SIZES}
    result = run("fedper")
    assert_close(weights(result), body)
    assert_close({name: personal_model(result, name) for name in SIZES}, own)
    assert result.accuracy["global"] is None


def test_fedbn_keeps_each_clients_statistics_and_fedavg_averages_them():
    def normalised():
        return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))

    settings = {"data": samples, "model": normalised, "rounds": 1}
    kept, averaged = play("bn", strategy="fedbn", **settings), play("avg", **settings)
    own = {name: 0.1 * X[name].mean(0) for name in SIZES}  # one step of momentum 0.1 from zero
    for name in SIZES:
        assert_close(personal_model(kept, name)["0.running_mean"], own[name])
    assert weights(kept).keys() == {"1.weight", "1.bias"}
    assert_close(weights(averaged)["0.running_mean"], (6 * own["a"] + 12 * own["b"]) / 18)


def test_ditto():
    g, personal = START, dict.fromkeys(SIZES, START)
    for _ in range(2):
        personal = {name: descend(personal[name], pulled(name, g, 0.7), 2) for name in SIZES}
        g = mean({name: descend(g, pulled(name, g, 0)) for name in SIZES})
    result = run({"name": "ditto", "lambda": 0.7, "personal-epochs": 2})
    assert_close(weights(result), g)
    assert_close({name: personal_model(result, name) for name in SIZES}, personal)


def test_fedproto():
    own, prototypes = dict.fromkeys(SIZES, START), None
    for _ in range(2):
        for name in SIZES:

            def loss(w, name=name, prototypes=prototypes):
                if prototypes is None:
                    return task_loss(w, name)
                gaps = features(w, name) - prototypes[Y[name]]
                return task_loss(w, name) + 2 * (gaps**2).mean()

            own[name] = descend(own[name], loss)
        prototypes = pooled_means(own)
    result = run({"name": "fedproto", "lambda": 2})
    last = result.clients[result.clients["round"] == 2].set_index("client")
    for name in SIZES:
        model = personal_model(result, name)
        assert_close({key: model[key] for key in START}, own[name])
        assert_close(model["head.prototypes"], prototypes)
        nearest = torch.cdist(features(own[name], name), prototypes).argmin(1)
        assert last.accuracy_post[name] == pytest.approx(
            (nearest == Y[name]).double().mean().item()
        )


def test_fedala():
    heads = ("head.weight", "head.bias")
    blend = {name: {key: torch.ones(SHAPES[key]) for key in heads} for name in SIZES}

    def merged(name, own, g, epochs):
        def model(w):
            return g | {key: own[key] + (g[key] - own[key]) * w[key] for key in heads}

        for _ in range(epochs):
            gradient = torch.func.grad(lambda w: task_loss(model(w), name))(blend[name])
            blend[name] = {
                key: (blend[name][key] - 30 * gradient[key]).clamp(0, 1) for key in heads
            }
        return model(blend[name])

    start = dict.fromkeys(SIZES, START)
    for epochs in (4, 1):
        own = {name: descend(start[name], pulled(name, START, 0)) for name in SIZES}
        start = {name: merged(name, own[name], mean(own), epochs) for name in SIZES}
    assert any((w < 0.9).any() for each in blend.values() for w in each.values())
    result = run({"name": "fedala", "eta": 30, "sample": 1, "max-epochs": 4})
    assert_close({name: personal_model(result, name) for name in SIZES}, start)


class Bowl(nn.Module):
    """With the loss below, a client's objective is ½ · mean(x²) · ‖w‖² − mean(x) · Σw."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor([1.0, -2.0]))

    def forward(self, x):
        return x * self.w - 1


def half_square(output, labels):
    return output.square().sum(1).mean() / 2


@pytest.mark.parametrize(("momentum", "fraction"), [(0, 1), (0, 0.67), (0.5, 1)])
def test_scaffold_on_a_quadratic_with_unequal_step_counts(momentum, fraction):
    clients = {"a": (0.5, 4), "b": (1.0, 8), "c": (2.0, 20)}  # every sample's x, and how many

    def data():
        rows = [(torch.tensor([x]), i % 2, at) for at, (x, n) in clients.items() for i in range(n)]
        return {"train": rows, "test": rows}

    grid = Tapped()
    settings = {"rounds": 4, "epochs": 1, "batch_size": 4, "momentum": momentum}
    task = {"loss": half_square}
    result = run("scaffold", grid, data=data, model=Bowl, task=task, fraction=fraction, **settings)
    x, c = torch.tensor([1.0, -2.0]), torch.zeros(2)
    own = dict.fromkeys(clients, torch.zeros(2))
    for _, present in result.clients.groupby("round").client:
        ends, before = {}, dict(own)
        for name in present:
            (a, n), y, velocity, raw = clients[name], x, 0, []
            for _ in range(n // 4):
                raw.append(a * (a * y - 1))
                velocity = momentum * velocity + raw[-1] - own[name] + c
                y = y - LR * velocity
            option_two = own[name] - c + (x - y) / (n // 4 * LR)
            ends[name], own[name] = y, sum(raw) / len(raw) if momentum else option_two
        x = sum(clients[at][1] * ends[at] for at in ends) / sum(clients[at][1] for at in ends)
        sent, c = c, c + sum(own[name] - before[name] for name in ends) / 3
    assert_close(weights(result)["w"], x)
    assert_close(grid.exchanges[-1][1]["control"]["w"], sent)
    assert sent.abs().min() > 0.01


def test_scaffold_is_fedavg_until_it_has_controls():
    first = [weights(brief(name, strategy=name, rounds=1)) for name in ("scaffold", "fedavg")]
    second = [
        weights(brief(f"{name}2", strategy=name, rounds=2)) for name in ("scaffold", "fedavg")
    ]
    assert same_tensors(*first)
    assert not same_tensors(*second)


def test_dittos_global_model_is_fedavgs():
    ditto, fedavg = brief("ditto", strategy="ditto"), brief("fedavg")
    assert same_tensors(weights(ditto), weights(fedavg))
    assert ditto.accuracy["global"] == fedavg.accuracy["post"]
    assert ditto.accuracy["pre"] == ditto.accuracy["post"]


def test_settings_combine_without_code():
    combined = brief("combined", strategy={"name": "fedprox", "mu": 0, "private": "norm"})
    assert bits(combined) == bits(brief("fedbn", strategy="fedbn"))


def test_every_tensor_keeps_its_dtype_and_shape():
    grid = Tapped()
    result = weights(brief("run", grid, partition="dirichlet", clients=3))
    first = grid.exchanges[0][1]["weights"]
    assert {k: (t.dtype, t.shape) for k, t in result.items()} == {
        k: (t.dtype, t.shape) for k, t in first.items()
    }
    assert result["bn1.num_batches_tracked"].dtype == torch.int64
    assert result["bn1.num_batches_tracked"] > 3


def test_a_counter_is_rounded_and_not_cut_off():
    modules = nn.ModuleDict({"model": nn.BatchNorm1d(1)})
    Strategy().load(modules, {"num_batches_tracked": torch.tensor(6.9999)})
    assert modules["model"].num_batches_tracked == 7


def test_feddyn():
    alpha, g = 0.6, START
    zeros = {key: torch.zeros_like(value) for key, value in START.items()}
    h, gradients = zeros, dict.fromkeys(SIZES, zeros)
    for _ in range(3):
        own = {}
        for name in SIZES:

            def loss(w, name=name, g=g):
                linear = sum((gradients[name][key] * w[key]).sum() for key in w)
                return pulled(name, g, alpha)(w) - linear

            own[name] = w = descend(g, loss)
            gradients[name] = {key: gradients[name][key] - alpha * (w[key] - g[key]) for key in w}
        h = {key: h[key] - alpha * sum(own[name][key] - g[key] for name in own) / 2 for key in h}
        g = {key: sum(own[name][key] for name in own) / 2 - h[key] / alpha for key in g}
    assert_close(weights(run({"name": "feddyn", "alpha": alpha}, rounds=3)), g)


def test_fine_tuning_trains_the_head_of_the_aggregate():
    result = run({"name": "fedavg-ft", "adapt": {"epochs": 4, "lr": LR, "momentum": 0}}, rounds=1)
    g = mean({name: descend(START, pulled(name, START, 0)) for name in SIZES})
    assert_close(weights(result), g)
    for name in SIZES:
        head = {key: g[key] for key in g if key.startswith("head")}
        head = descend(head, lambda own, name=name: task_loss(g | own, name), steps=4)
        assert_close(personal_model(result, name), g | head)


def test_recalibration_takes_the_statistics_of_the_clients_own_data():
    def model():
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))

    result = run({"name": "fedavg", "adapt": "recalibrate"}, model=model)
    g = weights(result)
    for name in SIZES:
        hidden = X[name] @ g["0.weight"].T + g["0.bias"]
        expected = g | {"1.running_mean": hidden.mean(0), "1.running_var": hidden.var(0)}
        expected["1.num_batches_tracked"] = g["1.num_batches_tracked"] + 1
        assert_close(personal_model(result, name), expected)


def test_centralized_descends_the_pooled_loss_and_sends_nothing():
    result = run("centralized", batch_size=18)
    pooled = descend(
        START, lambda w: sum(SIZES[at] * task_loss(w, at) for at in SIZES) / 18, steps=6
    )
    assert_close(personal_model(result, "all"), pooled)
    assert result.summary["bytes_up"] == 0
    assert set(result.metrics.domain) == {"", "a", "b"}


@pytest.mark.parametrize(
    ("mode", "private"),
    [("successive", {"conv1", "bn1", "layer1", "layer2"}), ("skip", {"layer2"})],
)
def test_partialfed_keeps_a_resnets_stages_at_home(mode, private):
    strategy = {"name": "partialfed", "mode": mode, "stage": 3}
    result = brief("run", strategy=strategy, model="resnet8", rounds=1)
    kept = personal_model(result, "east").keys() - weights(result).keys()
    assert {name.partition(".")[0] for name in kept} == private


@pytest.mark.parametrize(("factor", "takes_the_head"), [(1.01, True), (0.99, False)])
def test_fedu_takes_the_global_head_only_while_the_encoder_stays_close(factor, takes_the_head):
    own = {name: descend(START, pulled(name, START, 0)) for name in SIZES}
    moved = float((own["a"]["body.weight"] - START["body.weight"]).norm())
    result = run({"name": "fedu", "threshold": factor * moved}, rounds=1)
    head = {key: own["a"][key] for key in START if key.startswith("head") and not takes_the_head}
    assert_close(personal_model(result, "a"), mean(own) | head)
