"""FedDBE, GPFL and pFedFDA, against literal transcriptions and scikit-learn's LDA."""

import numpy as np
import pytest
import torch
from kit import Tapped, personal_model, raises
from literal import (
    SIZES,
    START,
    Small,
    X,
    Y,
    assert_models,
    built,
    descend,
    descend_part,
    features,
    head,
    mean,
    part,
    run,
    task_loss,
)
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, layer_norm
from torch.testing import assert_close

from fedpeel.strategies import PFedFDA
from fedpeel.strategies.personalization.pfedfda import Gaussians
from fedpeel.trained import SavedRun

NAMES = ["feddbe", "gpfl", "pfedfda"]


@pytest.mark.parametrize("mu", [1, 0.3])
def test_feddbe_warms_up_and_then_trains_a_private_shift_under_the_mean_penalty(mu):
    def trained(w, name, target):
        running = torch.zeros(4)

        def loss(w):
            z = features(w, name)
            if target is None:
                return task_loss(w, name)
            gap = (1 - mu) * running + mu * z.mean(0) - target
            return cross_entropy(head(w, z + w["head.shift"]), Y[name]) + 5 / 2 * (gap**2).mean()

        for _ in range(3):
            w, running = descend(w, loss, 1), (1 - mu) * running + mu * features(w, name).mean(0)
        return w, running

    models, target = dict.fromkeys(SIZES, START | {"head.shift": torch.zeros(4)}), None
    for _ in range(3):
        own = {name: trained(models[name], name, target) for name in SIZES}
        if target is None:
            target = sum(SIZES[name] * own[name][1] for name in SIZES) / 18
        shared = mean({name: own[name][0] for name in SIZES})
        models = {name: shared | part(own[name][0], "head.shift") for name in SIZES}
    assert_models(run({"name": "feddbe", "kappa": 5, "mu": mu}, rounds=3), models)


def test_gpfl_trains_two_gated_routes_and_keeps_its_head():
    def valve(w, z, condition):
        def net(at):
            hidden = (w[f"head.{at}.weight"] @ condition + w[f"head.{at}.bias"]).relu()
            return layer_norm(hidden, (4,)) * w[f"head.{at}.scale"] + w[f"head.{at}.offset"]

        return ((1 + net("gamma")) * z + net("beta")).relu()

    def personal(w, name):
        return w["head.embeddings"][Y[name]].mean(0)

    def objective(came, name):
        def loss(w):
            z, frozen = features(w, name), came["head.embeddings"]
            generic = valve(w, z, frozen.mean(0))
            cosines = cosine_similarity(generic[:, None], w["head.embeddings"][None], dim=2)
            decayed = part(w, ("head.embeddings", "head.gamma", "head.beta"))
            return (
                cross_entropy(head(w, valve(w, z, personal(came, name))), Y[name])
                + cross_entropy(cosines, Y[name])
                + 0.05 * ((generic - frozen[Y[name]]) ** 2).sum().sqrt()
                + 0.2 / 2 * sum((each**2).sum() for each in decayed.values())
            )

        return loss

    start = {key: each.detach() for key, each in built("gpfl")["model"].named_parameters()}
    models = dict.fromkeys(SIZES, start)
    for _ in range(2):
        own = {name: descend(models[name], objective(models[name], name)) for name in SIZES}
        models = {name: mean(own) | part(own[name], ("head.weight", "head.bias")) for name in SIZES}
    expected = {name: w | {"head.personal": personal(w, name)} for name, w in models.items()}
    assert_models(run({"name": "gpfl", "lambda": 0.05, "mu": 0.2}), expected)


def gaussian_head(means, covariance, name):
    priors = Y[name].bincount(minlength=3) / SIZES[name] + 1e-4
    shrunk = (1 - 1e-4) * covariance + 1e-4 * covariance.trace() / 4 * torch.eye(4)
    weight = means @ shrunk.inverse()
    bias = -(weight @ means.T).diagonal() / 2 + (priors / priors.sum()).log()
    return {"head.weight": weight, "head.bias": bias}


def blended(z, y, shared, beta):
    means = torch.stack([z[y == c].mean(0) if c in y else shared[0][c] for c in range(3)])
    covariance = (z - means[y]).T @ (z - means[y]) / (len(y) - 1) + 0.5 * torch.eye(4)
    return beta * means + (1 - beta) * shared[0], beta * covariance + (1 - beta) * shared[1]


def best_blend(w, name, shared, result):
    """The folds follow the order in which the run has stored the client's samples."""
    x, y, _ = SavedRun(result.path).site.batches(name, "train", SIZES[name]).batch(0)
    z = features(w, name)[torch.cdist(x, X[name]).argmin(1)]
    order = y.argsort(stable=True)

    def held_out(beta):
        total = 0
        for fit, test in ((order[::2], order[1::2]), (order[1::2], order[::2])):
            own = gaussian_head(*blended(z[fit], y[fit], shared, beta), name)
            total += cross_entropy(head(own, z[test]), y[test])
        return total

    return blended(z, y, shared, min(np.linspace(0, 1, 501), key=held_out))


@pytest.mark.parametrize("steps", [3, 0], ids=["trained", "frozen"])
def test_pfedfda_trains_under_the_global_gaussians_and_predicts_with_the_best_blend(steps):
    tapped, freeze = Tapped(), [] if steps else ["extractor"]
    result = run({"name": "pfedfda", "ridge": 0.5}, tapped, freeze=freeze)
    body, shared = part(START, "body"), (tapped.exchanges[0][1]["means"], torch.eye(4))
    for _ in range(2):
        own = {}
        for name in SIZES:
            w = body | gaussian_head(*shared, name)
            w = descend_part(w, "body", lambda w, name=name: task_loss(w, name), steps)
            own[name] = w | dict(zip("mc", best_blend(w, name, shared, result), strict=True))
        body, shared = part(mean(own), "body"), (mean(own)["m"], mean(own)["c"])
    for name in SIZES:
        expected = body | gaussian_head(*best_blend(body, name, shared, result), name)
        # Both sides find β only to about 0.001.
        assert_close(personal_model(result, name), expected, atol=5e-3, rtol=0)


def test_pfedfdas_local_head_is_scikit_learns_linear_discriminant():
    z, y = X["b"].double(), torch.tensor([0] * 6 + [1] * 4 + [2] * 2)
    unused = Gaussians(torch.zeros(3, 3).double(), torch.eye(3).double())
    means, covariance = PFedFDA(ridge=1e-12)._estimate(z, y, unused)
    # scikit-learn divides the scatter by n, and the authors by n − 1.
    weight, bias = Gaussians(means, covariance * 11 / 12).discriminant(y.bincount().double() / 12)
    lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=1e-4).fit(z.numpy(), y.numpy())
    assert_close(weight, torch.from_numpy(lda.coef_), atol=1e-9, rtol=0)
    assert_close(bias, torch.from_numpy(lda.intercept_), atol=1e-9, rtol=0)


def test_pfedfda_keeps_the_global_gaussians_where_no_class_has_two_samples():
    def few():
        rows = [(X["b"][c], c, name) for name in SIZES for c in range(3)]
        return {"train": rows, "test": [(X["a"][0], 0, name) for name in SIZES]}

    tapped = Tapped()
    run("pfedfda", tapped, data=few, rounds=1)
    for _, sent, answer in tapped.exchanges:
        assert_close(
            [answer[at] for at in Gaussians._fields], [sent[at] for at in Gaussians._fields]
        )


def only_a_head(bias=True):
    return nn.Sequential(nn.Linear(3, 3, bias=bias))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "settings",
    [
        {"model": Small, "freeze": ["extractor"]},
        {"model": only_a_head},
        {"model": only_a_head, "model.bias": False},
    ],
    ids=["frozen", "no extractor", "no bias"],
)
def test_it_fits_a_head_on_fixed_features(name, settings):
    result = run(name, **settings)
    assert set(result.clients.status) == {"ok"}
    first, second = (personal_model(result, client) for client in SIZES)
    assert not all(first[key].equal(second[key]) for key in first)
    assert all(first[key].equal(START[key]) for key in part(first, "body"))


def test_pfedfda_refuses_a_frozen_head():
    with raises("strategy.needs-trainable-layers", "pfedfda"):
        run("pfedfda", freeze=["head"])


@pytest.mark.parametrize("name", NAMES)
def test_a_model_that_is_itself_the_linear_layer_is_refused(name):
    def bare():
        return nn.Linear(3, 3)

    with raises("model.no-head"):
        run(name, model=bare)
