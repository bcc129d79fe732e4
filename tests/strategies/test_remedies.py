"""The adaptations that leave training alone, and `personal`, against literal transcriptions."""

import pytest
import torch
from kit import Tapped, personal_model, play, raises, same_tensors, weights
from literal import (
    SIZES,
    START,
    Small,
    X,
    Y,
    alone,
    assert_models,
    brief,
    descend,
    features,
    mean,
    run,
    scores,
)
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import fedpeel
from fedpeel.strategies.personalization import mixing

PERSONAL = {"name": "personal", "validation": 0}


def shifted(w, offsets):
    return w | {"head.bias": w["head.bias"] + offsets}


def blend(*weighed):
    return {key: sum(share * w[key] for share, w in weighed) for key in weighed[0][1]}


def lopsided():
    rows = [
        (x, 0 if at == "a" else y % 2 + 1, at)
        for at in X
        for x, y in zip(X[at], Y[at].tolist(), strict=True)
    ]
    return {"train": rows, "test": rows}


def test_prior_adds_the_log_ratio_of_class_shares_and_sends_no_count():
    """A client with one class gets the least that is ever added: one sample."""
    grid = Tapped()
    result = run({"name": "fedavg", "adapt": "prior"}, grid, data=lopsided, rounds=1)
    pooled = torch.tensor([0.33, 0.44, 0.22]) / 0.99
    own = (torch.tensor([6, 0, 0]) + pooled) / 7
    assert_close(personal_model(result, "a"), shifted(weights(result), (own / pooled).log()))
    assert not any(request.class_shares for request, _, _ in grid.exchanges)
    assert {key for _, _, up in grid.exchanges for key in up} == {"weights"}


def test_average_weighs_the_t_th_pre_model_by_t_and_the_next_two_numbers():
    g, history = START, []
    for _ in range(3):
        history.append({at: descend(g, alone(at)) for at in SIZES})
        g = mean(history[-1])
    shares = (6 / 90, 24 / 90, 60 / 90)
    expected = {at: blend(*zip(shares, (own[at] for own in history), strict=True)) for at in SIZES}
    assert_models(run({"name": "fedavg", "adapt": "average"}, rounds=3), expected)


@pytest.mark.parametrize("name", ["fedprox", "fedbn", "flwr.serverapp.strategy:FedAvgM"])
def test_they_go_with_any_method_and_leave_its_training_as_it_was(name):
    settings = {"partition": "dirichlet", "clients": 2}
    plain = brief("plain", strategy=name, **settings)
    for adapt in ("prior", "average"):
        adapted = brief(adapt, strategy={"name": name, "adapt": adapt}, **settings)
        assert same_tensors(weights(plain), weights(adapted))
        assert not same_tensors(*(personal_model(each, "client-0") for each in (plain, adapted)))


def without_a_bias():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3, bias=False))


@pytest.mark.parametrize("strategy", ["personal", {"name": "fedavg", "adapt": "prior"}])
@pytest.mark.parametrize("settings", [{"model": without_a_bias}, {"freeze": "head"}])
def test_a_head_without_a_bias_that_trains_is_refused(strategy, settings):
    with raises("strategy.needs-head-bias"):
        run(strategy, **settings)


def log_shares(labels):
    return ((labels.bincount(minlength=3) + 0.5) / (len(labels) + 1.5)).log()


def test_personal_trains_with_the_prior_and_the_prototypes_and_mixes_half_and_half():
    g, prototypes, history = START, None, []
    for _ in range(2):
        own, seen = {}, {}
        for at in SIZES:

            def loss(w, at=at, prototypes=prototypes):
                z, task = features(w, at), cross_entropy(scores(w, at), Y[at])
                if prototypes is None:
                    return task
                near, centre = ((z - to) ** 2 for to in (prototypes[Y[at]], prototypes.mean(0)))
                return task + 0.7 * near.sum() / centre.sum()

            w, seen[at] = shifted(g, log_shares(Y[at])), 0
            for _ in range(3):
                seen[at], w = seen[at] + features(w, at) / 3, descend(w, loss, steps=1)
            own[at] = w
        every, labels = torch.cat([*seen.values()]), torch.cat([*Y.values()])
        prototypes = torch.stack([every[labels == c].mean(0) for c in range(3)])
        g = mean({at: shifted(own[at], -log_shares(Y[at])) for at in SIZES})
        history.append(own)
    result = run(PERSONAL | {"lambda": 0.7})
    assert_close(weights(result), g)
    expected = {
        at: blend(
            (0.5, shifted(g, log_shares(Y[at]))), (0.1, history[0][at]), (0.4, history[1][at])
        )
        for at in SIZES
    }
    assert_models(result, expected)


def test_without_its_terms_personal_trains_as_fedavg_and_sends_only_weights():
    grid = Tapped()
    result = brief("personal", grid, strategy=PERSONAL | {"lambda": 0, "prior": False})
    assert same_tensors(weights(result), weights(brief("fedavg")))
    assert {key for _, *trees in grid.exchanges for tree in trees for key in tree} == {"weights"}


@pytest.mark.parametrize(
    ("settings", "sent"), [({}, True), ({"model": "mlp"}, False), ({"freeze": "norm"}, False)]
)
def test_personal_uses_prototypes_by_default_only_where_normalisation_trains(settings, sent):
    brief("run", grid := Tapped(), strategy="personal", rounds=1, **settings)
    assert {"means" in up for _, _, up in grid.exchanges} == {sent}


class Watched(Small):
    trained_on: list = []  # noqa: RUF012

    def forward(self, x):
        if self.training and torch.is_grad_enabled():
            self.trained_on.append({tuple(row) for row in x.tolist()})
        return super().forward(x)


def test_personal_trains_on_its_validation_samples_only_once_it_has_chosen(monkeypatch):
    chosen_on, choose = [], mixing.choose

    def spy(client, validation, shares):
        chosen_on.append({tuple(row) for batch in validation for row in batch.inputs.tolist()})
        return choose(client, validation, shares)

    monkeypatch.setattr(mixing, "choose", spy)
    strategy = {"name": "personal", "validation": 0.4, "validation-rounds": 2}
    result = run(strategy, model=Watched, rounds=4, epochs=1)
    everything = {tuple(row) for row in X["b"].tolist()}
    (held,) = chosen_on  # the other client has too few samples to hold any out
    steps = [step for step in Watched.trained_on if step <= everything][-4:]
    assert (len(held), steps) == (5, [everything - held] * 2 + [everything] * 2)
    assert set(result.metrics.query("metric == 'mix'")[["round", "client"]].stack()) == {3, "b"}


def clients_of(agree):
    """If clients agree, they share a rule that none can learn alone. If not, each has its own."""
    generator = torch.Generator().manual_seed(0)
    rules, rows = torch.randn(6, 40, 2, generator=generator), []
    for site in range(6):
        x = torch.randn(80 if agree else 400, 40, generator=generator)
        labels = (x @ rules[0 if agree else site]).argmax(1).tolist()
        rows += [(sample, label, f"site{site}") for sample, label in zip(x, labels, strict=True)]
    return rows


@pytest.mark.parametrize("agree", [True, False])
def test_a_client_takes_its_own_weights_only_where_the_others_mislead_it(agree):
    settings = {"model": "mlp", "rounds": 4, "epochs": 3, "lr": 0.2, "analysis.every": 0}
    strategy = {"name": "personal", "validation-rounds": 3, "validation": 0.4}
    result = play("run", strategy=strategy, data=lambda: clients_of(agree), **settings)
    own = result.metrics.query("metric == 'mix' and item == 'weights'").value
    assert (len(own), own.mean() < 0.4 if agree else own.min() > 0.6) == (6, True)
    (exhibit,) = result.attachment("exhibits")
    assert [row[0] for row in exhibit.panels[0].values] == pytest.approx(list(100 * own))


def test_a_mix_is_one_network_with_statistics_between_the_aggregates_and_the_clients(monkeypatch):
    def model():
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))

    monkeypatch.setattr(mixing, "choose", lambda *_: mixing.Mix(0, 0.25, 1.5))
    strategy = {"name": "personal", "validation": 0.5, "validation-rounds": 1}
    result = run(strategy, model=model)
    g, found = weights(result), fedpeel.load(result.path, client="b").network.state_dict()
    hidden = X["b"] @ g["0.weight"].T + g["0.bias"]
    assert found.keys() == g.keys()
    assert_close(found["1.running_mean"], 0.75 * g["1.running_mean"] + 0.25 * hidden.mean(0))
    assert_close(found["1.running_var"], 0.75 * g["1.running_var"] + 0.25 * hidden.var(0))
    assert_close(found["2.bias"], g["2.bias"] + 1.5 * log_shares(Y["b"]))
