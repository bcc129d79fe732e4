"""Methods with private parts, against literal transcriptions."""

import pytest
import torch
from kit import Tapped, personal_model, weights
from literal import (
    LR,
    SIZES,
    START,
    Y,
    alone,
    assert_models,
    built,
    descend,
    descend_part,
    features,
    head,
    mean,
    part,
    pooled_means,
    prefixed,
    run,
    scores,
    task_loss,
    within,
)
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.testing import assert_close

from fedpeel import InputError
from fedpeel.strategies import STRATEGIES


def test_moon():
    g, own = START, {}
    for _ in range(3):
        for name in SIZES:
            previous = own.get(name, g)

            def loss(w, name=name, g=g, previous=previous):
                near, far = (
                    (cosine_similarity(features(w, name), features(other, name)) / 0.5).exp()
                    for other in (g, previous)
                )
                return task_loss(w, name) - 5 * (near / (near + far)).log().mean()

            own[name] = descend(g, loss)
        g = mean(own)
    assert_close(weights(run({"name": "moon", "mu": 5}, rounds=3)), g)


def test_lg_fedavg():
    own = dict.fromkeys(SIZES, START)
    for _ in range(2):
        own = {name: descend(own[name], alone(name)) for name in SIZES}
        own = {name: own[name] | part(mean(own), "head") for name in SIZES}
    assert_models(run("lg-fedavg"), own)


def test_fedrep():
    own = dict.fromkeys(SIZES, START)
    for _ in range(2):
        own = {name: descend_part(own[name], "head", alone(name), 2) for name in SIZES}
        own = {name: descend_part(own[name], "body", alone(name)) for name in SIZES}
        own = {name: own[name] | part(mean(own), "body") for name in SIZES}
    assert_models(run({"name": "fedrep", "head-epochs": 2}), own)


def test_fedbabu_never_trains_on_from_a_tuned_model():
    g = START
    for _ in range(2):
        g = mean({name: descend_part(g, "body", alone(name)) for name in SIZES})
    result = run("fedbabu")
    assert_close(weights(result), g)
    assert_models(result, {name: descend(g, alone(name), 5) for name in SIZES})


def test_fedas():
    start = dict.fromkeys(SIZES, START)
    for _ in range(2):
        own = {name: descend(start[name], alone(name)) for name in SIZES}
        slopes = {name: torch.func.grad(alone(name))(own[name]) for name in SIZES}
        trace = {name: sum((each**2).sum() for each in slopes[name].values()) for name in SIZES}
        body = {
            key: sum(trace[name] * own[name][key] for name in SIZES) / sum(trace.values())
            for key in part(START, "body")
        }
        for name in SIZES:

            def gap(w, name=name, own=own):
                return ((features(w, name) - features(own[name], name)) ** 2).mean()

            start[name] = descend_part(own[name] | body, "body", gap, 1, lr=2)
    assert_models(run({"name": "fedas", "align-lr": 2}), start)


def test_fedspu():
    grid = Tapped()
    result = run({"name": "fedspu", "ratios": [0.5, 0.75]}, grid, rounds=3)
    drawn = {(request.round, request.client): down["active"] for request, down, _ in grid.exchanges}
    assert {(name, int(each.sum())) for (_, name), each in drawn.items()} == {("a", 2), ("b", 3)}
    g, own = START, dict.fromkeys(SIZES, START)
    for number in (1, 2, 3):
        masks = {}
        for name in SIZES:
            on = drawn[number, name].float()
            masks[name] = m = dict(zip(START, (on[:, None], on, on[None], 1), strict=True))
            w = {key: m[key] * g[key] + (1 - m[key]) * own[name][key] for key in g}
            for _ in range(3):
                slope = torch.func.grad(alone(name))(w)
                w = {key: w[key] - LR * m[key] * slope[key] for key in w}
            own[name] = w
        sums = mean({name: {key: masks[name][key] * own[name][key] for key in g} for name in SIZES})
        says = mean(masks)
        g = {
            key: torch.where(torch.as_tensor(says[key]) > 0, sums[key] / says[key], g[key])
            for key in g
        }
    assert_close(weights(result), g)


def kl(student, teacher):
    p, q = teacher.detach().softmax(1), student.softmax(1)
    return (p * (p / q).log()).sum(1).mean()


def test_fml():
    helper, own = START, dict.fromkeys(SIZES, START)
    for _ in range(2):
        helpers = {}
        for name in SIZES:

            def loss(w, name=name):
                mine, its = scores(w, name), scores(within("h.", w), name)
                first = 0.3 * cross_entropy(mine, Y[name]) + 0.7 * kl(mine, its)
                return first + 0.8 * cross_entropy(its, Y[name]) + 0.2 * kl(its, mine)

            both = descend(own[name] | prefixed("h.", helper), loss)
            own[name], helpers[name] = {key: both[key] for key in START}, within("h.", both)
        helper = {key: (helpers["a"][key] + helpers["b"][key]) / 2 for key in START}
    result = run({"name": "fml", "alpha": 0.3, "beta": 0.8})
    assert_close(weights(result), helper)
    assert_models(result, own)


def test_fedkd():
    def truncated(change):
        if change.ndim == 1:
            return change
        u, s, vt = torch.linalg.svd(change, full_matrices=False)
        rank = next(k for k in (1, 2, 3) if (s[:k] ** 2).sum() >= 0.6 * (s**2).sum())
        return u[:, :1] * s[:1] @ vt[:1] if rank == 1 else change  # rank 2 is no smaller

    strategy, grid = {"name": "fedkd", "helper-lr": 0.3, "energy": 0.6}, Tapped()
    helper = START
    own = dict.fromkeys(SIZES, START | {"W": built(strategy, True)["bridge"].weight.detach()})
    for _ in range(2):
        changes = {}
        for name in SIZES:

            def loss(w, h, name=name):
                mine, its = scores(w, name), scores(h, name)
                task = cross_entropy(mine, Y[name]) + cross_entropy(its, Y[name])
                hidden = ((features(w, name) - features(h, name) @ w["W"].T) ** 2).mean()
                return task + (kl(mine, its) + kl(its, mine) + hidden) / task.detach()

            w, h = own[name], helper
            for _ in range(3):
                dw, dh = torch.func.grad(loss, (0, 1))(w, h)
                w, h = {k: w[k] - LR * dw[k] for k in w}, {k: h[k] - 0.3 * dh[k] for k in h}
            own[name], changes[name] = w, {key: truncated(h[key] - helper[key]) for key in h}
        helper = {key: helper[key] + truncated(mean(changes)[key]) for key in helper}
    result = run(strategy, grid)
    assert_close(weights(result), helper)
    assert_models(result, {name: {key: own[name][key] for key in START} for name in SIZES})
    assert all("first" in each["change"]["body.weight"] for each in grid.exchanges[-1][1:])


def two(w, name):
    return features(within("own.", w), name), features(within("small.", w), name)


FUSED = (
    prefixed("own.", part(START, "body"))
    | prefixed("small.", part(START, "body"))
    | part(START, "head")
)


def test_pfedafm():
    own = dict.fromkeys(SIZES, FUSED | {"mix.alpha": torch.ones(4)})
    for _ in range(3):
        for name in SIZES:

            def mixed(w, name=name):
                mine, its = two(w, name)
                return cross_entropy(
                    head(w, w["mix.alpha"] * mine + (1 - w["mix.alpha"]) * its), Y[name]
                )

            def small_alone(w, name=name):
                return cross_entropy(head(w, two(w, name)[1]), Y[name])

            w = own[name]
            for _ in range(3):
                slope = torch.func.grad(mixed)(w)
                alpha = (w["mix.alpha"] - 500 * slope["mix.alpha"]).clamp(0, 1)
                w = {k: w[k] - LR * slope[k] for k in w} | part(w, "small") | {"mix.alpha": alpha}
            own[name] = descend_part(w, "small", small_alone)
        own = {name: own[name] | part(mean(own), "small") for name in SIZES}
    assert min(w["mix.alpha"].min() for w in own.values()) < 0.999
    assert_models(run({"name": "pfedafm", "alpha-lr": 500}, rounds=3), own)


def test_fedmrl():
    strategy = {"name": "fedmrl", "coarse": 0.5}
    modules = built(strategy, client=True)
    first = FUSED | part(modules["model"].state_dict(), "mix")
    own = dict.fromkeys(SIZES, first | prefixed("h.", part(modules["helper"].state_dict(), "head")))
    for _ in range(2):
        for name in SIZES:

            def loss(w, name=name):
                z = (
                    torch.cat(two(w, name)[::-1], 1) @ w["mix.linear.weight"].T
                    + w["mix.linear.bias"]
                )
                coarse = head(within("h.", w), z[:, :2])
                return cross_entropy(head(w, z), Y[name]) + cross_entropy(coarse, Y[name])

            own[name] = descend(own[name], loss)
        own = {name: own[name] | part(mean(own), ("small.", "h.")) for name in SIZES}
    assert_models(run(strategy), {name: {key: own[name][key] for key in first} for name in SIZES})


def wider():
    return nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 5), nn.Linear(5, 3))


@pytest.mark.parametrize(
    "name", [n for n, cls in STRATEGIES.entries.items() if cls.accepts_families() and n != "fedar"]
)
def test_a_method_that_accepts_different_models_runs_on_them(name):
    family = {"name": "mixed", "members": [f"{__file__}:wider", "literal:Small"], "features": 6}
    strategy = {"name": name} | ({"encoder": "random"} if name == "fedtsp" else {})
    result = run(strategy, model=family, **{"analysis.every": 2})
    assert set(result.clients.status) == {"ok"}
    assert result.clients.accuracy_post.notna().all()
    assert personal_model(result, "a").keys() != personal_model(result, "b").keys()


def test_the_helper_is_the_smallest_model():
    result = run(
        "fml",
        model={"name": "mixed", "members": [f"{__file__}:wider", "literal:Small"], "features": 4},
        rounds=1,
    )
    assert weights(result).keys() == START.keys()


def test_a_setting_that_a_method_cannot_honour_is_refused():
    with pytest.raises(InputError, match="not a setting of fedheal"):
        run({"name": "fedheal", "rule": "yogi"})


def test_fedpac_aligns_features_and_mixes_heads_by_the_best_of_all_shares():
    own, prototypes = dict.fromkeys(SIZES, START), None
    for _ in range(2):
        h, variances, trained = {}, {}, {}
        for name, size in SIZES.items():
            z = features(own[name], name)
            h[name] = torch.stack([z[Y[name] == c].sum(0) / size for c in range(3)])
            variances[name] = ((z**2).sum() / size - (h[name] ** 2).sum()) / size

            def loss(w, name=name, prototypes=prototypes):
                gaps = 0 if prototypes is None else features(w, name) - prototypes[Y[name]]
                return task_loss(w, name) + 0.7 * torch.as_tensor(gaps**2.0).mean()

            fitted = descend_part(own[name], "head", alone(name), steps=1, lr=0.3)
            trained[name] = descend_part(fitted, "body", loss)
        prototypes, share = pooled_means(trained), torch.linspace(0, 1, 100_001)
        for name, other in ("ab", "ba"):
            bias = ((h[name] - h[other]) ** 2).sum()
            error = (1 - share) ** 2 * variances[name] + share**2 * (variances[other] + bias)
            best, theirs = share[error.argmin()], part(trained[other], "head")
            own[name] = mean(trained) | {k: trained[name][k].lerp(theirs[k], best) for k in theirs}
    assert_models(run({"name": "fedpac", "lambda": 0.7, "head-lr": 0.3}), own)
