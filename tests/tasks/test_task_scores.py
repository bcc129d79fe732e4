"""Each task's scores, against scikit-learn's and torchmetrics' on the pooled predictions."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from torchmetrics.functional import classification, segmentation

from fedpeel.analysis.attribution import Restorations
from fedpeel.data.preparation import Target
from fedpeel.metrics import Metric
from fedpeel.tasks import TASKS, scores
from fedpeel.tasks.scoring import Scoring
from fedpeel.training.batches import Batches

SEEDS = st.integers(0, 10**6)


def pooled(task, outputs, labels, target=None, clients=3, function=None):
    """As the server gets them: from several clients, domains and batches."""
    scoring, sums = Scoring(TASKS.build(task), Metric("own"), function), []
    for output, label in zip(outputs.chunk(clients), labels.chunk(clients), strict=True):
        domains = torch.arange(len(label)) % 2
        data = Batches(torch.zeros(len(label), 1), label, domains, 0, 7, target=target)
        sums += map(scores.unpacked, scoring.by_domain(output, data).values())
    return scoring.metrics(scores.added(sums))


@settings(max_examples=15)  # scikit-learn takes most of the time
@given(SEEDS, st.integers(1, 3), st.sampled_from([0, 50, 1e6]))
def test_regression(seed, width, mean):
    rng = np.random.default_rng(seed)
    truth, noise = torch.tensor(rng.normal(size=(2, 60, width)), dtype=torch.float32)
    target = Target(kind="numbers", means=(mean,) * width, scales=tuple(rng.uniform(2, 9, width)))
    pair = [mean + np.array(target.scales) * x.double().numpy() for x in (truth, truth + noise)]
    wanted = {
        "r2": metrics.r2_score(*pair),
        "rmse": metrics.root_mean_squared_error(*pair),
        "mae": metrics.mean_absolute_error(*pair),
    }
    assert pooled("regression", truth + noise, truth, target) == pytest.approx(wanted, abs=1e-3)


def test_a_constant_target_has_no_r2():
    found = pooled("regression", torch.zeros(9, 1).double(), torch.full((9, 1), 0.1).double())
    assert (found["r2"], found["mae"]) == (None, pytest.approx(0.1))


def several_labels(seed, count=300):
    rng = np.random.default_rng(seed)
    truth = rng.random((count, 4)) < [0.5, 0.2, 0.1, 0]
    truth[:2, :3] = [[1], [0]]
    return torch.tensor(2 * truth - 1 + rng.normal(size=truth.shape)), torch.tensor(truth).float()


@settings(max_examples=15)  # scikit-learn takes most of the time
@given(SEEDS)
def test_multilabel(seed):
    logits, truth = several_labels(seed)
    found = pooled("multilabel", logits, truth)
    ranked = truth[:, :3], logits[:, :3]  # nobody has the last label
    assert found["macro-f1"] == pytest.approx(metrics.f1_score(truth, logits > 0, average="macro"))
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(*ranked), abs=1e-3)
    assert found["auprc"] == pytest.approx(metrics.average_precision_score(*ranked), abs=0.01)


@settings(max_examples=15)  # scikit-learn takes most of the time
@given(SEEDS, st.integers(2, 4))
def test_the_auprc_of_classes(seed, classes):
    rng = np.random.default_rng(seed)
    labels = torch.tensor(np.resize([*range(classes), 0, 0], 300))
    logits = 2 * torch.eye(classes)[labels] + torch.tensor(rng.normal(size=(300, classes)))
    chances = logits.softmax(1)[:, 1] if classes == 2 else logits.softmax(1)
    wanted = metrics.average_precision_score(labels, chances)
    assert pooled("supervised", logits, labels)["auprc"] == pytest.approx(wanted, abs=0.005)


def some_masks(seed, sides, count=12):
    generator = torch.Generator().manual_seed(seed)
    truth = torch.randint(3, (count, *sides), generator=generator)
    noise = torch.randn(count, 3, *sides, generator=generator)
    return noise + torch.eye(3)[truth].movedim(-1, 1), truth


@settings(max_examples=15)
@given(SEEDS, st.sampled_from([(5, 7), (3, 4, 5)]))
def test_segmentation(seed, sides):
    logits, truth = some_masks(seed, sides)
    pair = logits.argmax(1), truth
    options = {"include_background": False, "input_format": "index", "aggregation_level": "global"}
    wanted = {
        "dice": float(segmentation.dice_score(*pair, 3, average="macro", **options)),
        "iou": float(classification.multiclass_jaccard_index(*pair, 3, average=None)[1:].mean()),
    }
    assert pooled("segmentation", logits, truth.byte()) == pytest.approx(wanted, abs=1e-6)


def test_the_loss_of_masks_is_cross_entropy_plus_soft_dice():
    logits, truth = some_masks(0, (4, 4))
    entropy, chances = torch.nn.functional.cross_entropy(logits, truth), logits.softmax(1)
    dice = [
        (2 * chances[:, at][truth == at].sum() + 1)
        / (chances[:, at].sum() + (truth == at).sum() + 1)
        for at in (1, 2)
    ]
    for loss, wanted in (("cross-entropy", 0), ("dice+cross-entropy", 1 - sum(dice) / 2)):
        task = TASKS.build({"name": "segmentation", "loss": loss})
        assert task._criterion(None)(logits, truth) == pytest.approx(float(entropy + wanted))


@pytest.mark.parametrize(
    ("task", "draw", "metric"),
    [
        ("multilabel", several_labels, "auroc"),
        ("segmentation", lambda seed: some_masks(seed, (3, 3), 60), "dice"),
    ],
)
def test_sample_scores_have_the_metric_for_a_mean_and_give_its_standard_error(task, draw, metric):
    each = torch.stack([TASKS.build(task).sample_scores(*draw(seed)) for seed in range(200)])
    assert each[0].mean() == pytest.approx(pooled(task, *draw(0))[metric], abs=1e-3)
    claimed = each.std(1).mean() / each.shape[1] ** 0.5
    assert claimed == pytest.approx(float(each.mean(1).std()), rel=0.15)


def test_the_interval_between_two_models_is_the_paired_t_tests():
    first, second = torch.rand(2, 30, generator=torch.Generator().manual_seed(0)).double()
    found = Restorations.of({("a", ""): first, ("b", ""): second})
    wanted = tuple(stats.ttest_rel(second, first).confidence_interval())
    assert found.between(0, 1).interval() == pytest.approx(wanted)
    assert found.contrast([("b", "")], [("a", "")])[1:] == pytest.approx(wanted)


def worst_error(outputs, labels):
    return (outputs - labels).abs().amax(1)


def test_an_own_metric_of_each_sample_is_exact_and_in_the_targets_units():
    outputs, labels = torch.randn(2, 50, 2, generator=torch.Generator().manual_seed(0))
    target = Target(kind="numbers", means=(5, 5), scales=(10, 10))
    found = pooled("regression", outputs, labels, target, function=f"{__file__}:worst_error")
    assert list(found) == ["own", "r2", "rmse", "mae"]
    assert found["own"] == pytest.approx(10 * float(worst_error(outputs, labels).mean()))
