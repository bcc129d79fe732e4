"""Methods that share class means, against literal transcriptions."""

from pathlib import Path

import pytest
import torch
from kit import Tapped, play, weights
from literal import (
    LR,
    SIZES,
    START,
    Small,
    Y,
    alone,
    assert_models,
    built,
    class_means,
    descend,
    features,
    head,
    mean,
    part,
    pooled_means,
    run,
    samples,
    scores,
    task_loss,
)
from torch.nn.functional import cosine_similarity, cross_entropy, normalize
from torch.testing import assert_close

from fedpeel import Step
from fedpeel.runs.folder import RunFolder
from fedpeel.strategies import FedGen
from fedpeel.strategies.distillation.fedgen import Generator
from fedpeel.strategies.language import embed
from fedpeel.tasks.batch import Batch
from fedpeel.testing.harness import committed


def sent(grid, round, key):
    return next(down[key] for request, down, _ in grid.exchanges if request.round == round)


def vectors(v):
    hidden = (v["seeds"] @ v["layers.0.weight"].T + v["layers.0.bias"]).relu()
    return hidden @ v["layers.2.weight"].T + v["layers.2.bias"]


def nearest(points):
    return [min((p - q).norm() for q in points if q is not p) for p in points]


def with_margin(point, label, centres, margin):
    distances = [(point - centre).norm() for centre in centres]
    distances[label] = distances[label] + margin
    terms = [(-distance).exp() for distance in distances]
    return -(terms[label] / sum(terms)).log()


def test_feddistill_learns_from_the_others_alone():
    own = {name: descend(START, alone(name)) for name in SIZES}
    told = {name: class_means(scores(own[name], name).softmax(1), name) for name in SIZES}
    for name, other in ("ab", "ba"):
        labels = Y[name].tolist()

        def loss(w, name=name, teacher=told[other], labels=labels):
            rows = zip(scores(w, name).log_softmax(1), labels, strict=True)
            distilled = sum(-(teacher[y] * row).sum() for row, y in rows if y in teacher)
            return task_loss(w, name) + 2 * distilled / SIZES[name]

        own[name] = descend(own[name], loss)
    assert_models(run({"name": "feddistill", "gamma": 2}), own)


def test_fedgh():
    own, g = dict.fromkeys(SIZES, START), part(START, "head")
    for _ in range(2):
        own = {name: descend(own[name] | g, alone(name)) for name in SIZES}
        for name in "ba":  # the largest first
            means = class_means(features(own[name], name), name)
            batch = torch.stack([*means.values()]), torch.tensor([*means])
            g = descend(
                g, lambda w, batch=batch: cross_entropy(head(w, batch[0]), batch[1]), 1, 0.5
            )
    assert_models(run({"name": "fedgh", "server-lr": 0.5}), {name: own[name] | g for name in SIZES})


@pytest.mark.parametrize("cap", [100, 0.01])
def test_fedtgp(cap):
    strategy = {"name": "fedtgp", "server-epochs": 4, "server-lr": LR, "margin-cap": cap}
    told = [
        pair
        for name in SIZES
        for pair in class_means(features(descend(START, alone(name)), name), name).items()
    ]
    centres = [torch.stack([m for y, m in told if y == c]).mean(0) for c in range(3)]
    margin = min(max(nearest(centres)), cap)
    v = descend(
        dict(built(strategy)["vectors"].state_dict()),
        lambda v: sum(with_margin(m, y, vectors(v), margin) for y, m in told) / len(told),
        steps=4,
    )
    assert_models(
        run(strategy, rounds=1), {name: {"head.prototypes": vectors(v)} for name in SIZES}
    )


def test_fedsa():
    grid = Tapped()
    result = run({"name": "fedsa", "decay": 0.2, "contrast": 0.5, "calibration": 2}, grid)
    anchors, own, local = sent(grid, 1, "prototypes"), dict.fromkeys(SIZES, START), {}
    for _ in range(2):
        for name in SIZES:
            margin = max(sum(nearest(list(anchors))) / 3, local.get(name, 0))

            labels = Y[name].tolist()

            def loss(w, name=name, a=anchors, margin=margin, labels=labels):
                z = features(w, name)
                rows = zip(z, labels, strict=True)
                contrast = sum(with_margin(point, y, a, margin) for point, y in rows) / len(z)
                calibration = cross_entropy(head(w, a), torch.arange(3))
                pull = ((z - a[Y[name]]) ** 2).mean()
                return task_loss(w, name) + 0.1 * pull + 0.5 * contrast + 2 * calibration

            own[name] = descend(own[name], loss)
            gaps = nearest([*class_means(features(own[name], name), name).values()])
            local[name] = sum(gaps) / len(gaps)
        anchors = 0.2 * anchors + 0.8 * pooled_means(own)
    assert_models(result, {name: own[name] | {"head.prototypes": anchors} for name in SIZES})


def by_cosine(points, centres, labels, tau):
    return cross_entropy(cosine_similarity(points[:, None], centres[None], dim=2) / tau, labels)


def test_fedtsp():
    phrases = Path("phrases.toml").resolve()
    phrases.write_text('0 = ["a", "b", "c"]\n1 = ["d"]\n2 = ["e", "f"]')
    strategy = {"name": "fedtsp", "encoder": "random", "phrases.file": str(phrases)}
    strategy |= {"descriptions": 2, "temperature": 0.5, "server-lr": LR}
    still = play(
        "still", data=samples, model=Small, rounds=1, strategy=strategy | {"server-steps": 0}
    )
    trained = RunFolder(still.path).server.load(committed(still).last.server)["state"]["trained"]
    described = [[f"a photo of a {c}: {p}" for p in own] for c, own in enumerate(["ab", "d", "ef"])]
    words = torch.stack([embed("random", own).mean(0) for own in described])

    def texts(t):
        return (words + t["prompts"].sum(1)) @ t["matrix"].T

    own = dict.fromkeys(SIZES, START)
    for _ in range(2):
        for name in SIZES:

            def loss(w, name=name, t=trained):
                return task_loss(w, name) + by_cosine(features(w, name), texts(t), Y[name], 0.5)

            own[name] = descend(own[name], loss)
        images = pooled_means(own)
        trained = descend(
            trained, lambda t, at=images: by_cosine(texts(t), at, torch.arange(3), 0.5), 2
        )
    assert_models(run(strategy | {"server-steps": 2}), own)


def test_fedgen_fits_its_generator_to_the_mean_head_and_trains_clients_on_it():
    grid = Tapped()
    run({"name": "fedgen", "server-lr": 0.03}, grid)
    model, generator = Small(), Generator(32, Small().head).eval()
    generator.load_state_dict(sent(grid, 2, "generator"))
    assert generator.prior.tolist() == [7, 7, 4]
    g = mean({name: descend(START, alone(name)) for name in SIZES})
    torch.manual_seed(0)
    made, labels = generator(200)
    assert (head(g, made).argmax(1) == labels).float().mean() > 0.95

    step = Step(None, 0, 1, model, Batch(None, torch.zeros(200), None), None, torch.tensor(3.0), [])
    torch.manual_seed(0)
    found = FedGen(lambda_=2)._augmented(generator, step)
    assert_close(found, 3 + 2 * cross_entropy(head(START, made), labels))


def test_fedfa():
    g, anchors = START, torch.eye(3, 4)
    for _ in range(2):
        own = {}
        for name in SIZES:

            def loss(w, name=name, a=anchors):
                pull = ((features(w, name) - a[Y[name]]) ** 2).sum() / SIZES[name]
                return task_loss(w, name) + 0.05 * pull + cross_entropy(head(w, a), torch.arange(3))

            own[name] = descend(g, loss)
        g, anchors = mean(own), (anchors + pooled_means(own)) / 2
    assert_close(weights(run("fedfa")), g)


def test_fedlsa():
    strategy = {"name": "fedlsa", "server-steps": 2, "temperature": 0.5}
    modules = built(strategy)
    g, v = dict(modules["model"].state_dict()), dict(modules["vectors"].state_dict())

    def of_anchors(v):
        a = normalize(vectors(v))
        others = [[(a[i] @ a[j] / 0.5).exp() for j in range(3) if j != i] for i in range(3)]
        separation = sum((sum(row) / 2).log() for row in others) / 3
        return cross_entropy(head(g, a), torch.arange(3)) + 0.4 * separation

    for _ in range(2):
        v, own = descend(v, of_anchors, 2, 0.01), {}
        for name in SIZES:

            def loss(w, name=name, v=v):
                h = normalize(features(w, name) @ w["head.projection"].T)
                compactness = cross_entropy(h @ normalize(vectors(v)).T / 0.5, Y[name])
                return cross_entropy(head(w, h), Y[name]) + 0.7 * compactness

            own[name] = descend(g, loss)
        g = mean(own)
    assert_close(weights(run(strategy)), g)
