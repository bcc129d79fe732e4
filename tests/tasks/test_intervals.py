"""Intervals and curves from sums, against the raw predictions, and the intervals' coverage."""

from collections import Counter

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats
from sklearn import linear_model, metrics

from fedpeel.deployment.site import counts
from fedpeel.metrics import Metric
from fedpeel.tasks import TASKS, binary, scores
from fedpeel.tasks.scoring import Scoring
from fedpeel.training.batches import Batches


def sums(scoring, outputs, labels, units=None, sites=1, step=1):
    """Return the pooled statistics as the server gets them, rounded by each site to `step`."""
    units, parts = torch.arange(len(labels)) if units is None else units, []
    for output, label, unit in zip(
        *(at.chunk(sites) for at in (outputs, labels, units)), strict=True
    ):
        zeros = torch.zeros(len(label), dtype=torch.long)
        data = Batches(zeros[:, None], label, zeros, 0, 10**6)
        (sent,) = scoring.in_detail(
            output, data, unit, label if label.ndim == 1 else zeros
        ).values()
        parts.append(counts._statistics(scores.unpacked(sent), step) if step > 1 else sent)
    return scores.added(map(scores.unpacked, parts))


def scoring_of(task="supervised", **options):
    return Scoring(TASKS.build(task), Metric("accuracy"), **options)


def two_classes(rng, count):
    risks = rng.normal(-0.8, 1.6, count)
    labels = rng.random(count) < special.expit(risks)
    return torch.tensor(np.stack([0 * risks, 1.3 * risks + 0.4], 1)), torch.tensor(labels).long()


def several_classes(rng, count, classes=4):
    labels = rng.choice(classes, count, p=np.arange(2, classes + 2) / sum(range(2, classes + 2)))
    outputs = 1.5 * np.eye(classes)[labels] + rng.normal(size=(count, classes))
    return torch.tensor(1.5 * outputs), torch.tensor(labels)


def numbers(rng, count):
    truth = rng.normal(1, 1, (count, 1))
    return torch.tensor(0.8 * truth + 0.5 * rng.standard_t(10, (count, 1))), torch.tensor(truth)


def several_labels(rng, count):
    truth = rng.normal(size=(count, 1)) + rng.normal(size=(count, 3)) > [0, 0.5, 1]
    noise = rng.normal(size=(count, 1)) + rng.normal(size=(count, 3))
    return torch.tensor(2 * truth - 1 + noise), torch.tensor(truth).float()


def masks(rng, count):
    truth = rng.random((count, 4, 4)) < rng.random((count, 1, 1))
    noise = rng.normal(size=(count, 1, 1)) + rng.normal(size=truth.shape)
    return torch.tensor(np.stack([0 * noise, 3 * truth - 1.5 + noise], 1)), torch.tensor(
        truth
    ).byte()


def times(rng, count):
    risks = rng.normal(size=count)
    event, censoring = rng.exponential(np.exp(-risks)), rng.exponential(2, count)
    labels = np.stack([np.minimum(event, censoring), event < censoring], 1)
    return torch.tensor(risks[:, None]), torch.tensor(labels)


def coverage(task, draw, trials=150, patients=180, rows=1, **options):
    """Return how often each score's interval holds the score of a very large sample."""
    rng, scoring, held = np.random.default_rng(0), scoring_of(task), Counter()
    truth = scoring.metrics(sums(scoring, *draw(rng, 40_000)))
    for _ in range(trials):
        drawn = (*draw(rng, patients), torch.arange(patients))
        total = sums(scoring, *(at.repeat_interleave(rows, 0) for at in drawn), **options)
        for name, (low, high) in scoring.intervals(total).items():
            held[name] += low <= truth[name] <= high
    return {name: held[name] / trials for name in truth}


CASES = {
    "two classes": ("supervised", two_classes, {}),
    "four classes": ("supervised", several_classes, {}),
    "regression": ("regression", numbers, {}),
    "several labels": ("multilabel", several_labels, {}),
    "masks": ("segmentation", masks, {"patients": 40}),
    "patients with four rows": ("supervised", two_classes, {"rows": 4}),
    "regression with four rows": ("regression", numbers, {"rows": 4}),
    "survival with four rows": ("survival", times, {"rows": 4}),
    "sites that round": ("supervised", two_classes, {"sites": 4, "step": 5}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_scores_interval_covers_the_truth(case):
    task, draw, options = CASES[case]
    found = coverage(task, draw, **options)
    assert min(found.values()) >= 0.89, found
    assert np.mean(list(found.values())) <= 0.985, found


@pytest.mark.parametrize(("event", "threshold"), [(1, 0.5), (1, 0.2037), (0, 0.9)])
def test_the_scores_at_a_threshold_are_exact_and_have_wilsons_intervals(event, threshold):
    outputs, labels = two_classes(np.random.default_rng(1), 500)
    scoring = scoring_of(first_is_event=event == 0, threshold=threshold)
    total, chances = sums(scoring, outputs, labels, sites=3), outputs.softmax(1)[:, event]
    found, ends = scoring.metrics(total), scoring.intervals(total)
    tn, fp, fn, tp = metrics.confusion_matrix(labels == event, chances >= threshold).ravel()
    pairs = {"sensitivity": (tp, fn), "specificity": (tn, fp), "ppv": (tp, fp), "npv": (tn, fn)}
    right = int((outputs.argmax(1) == labels).sum())
    for name, (good, bad) in (pairs | {"accuracy": (right, 500 - right)}).items():
        test = stats.binomtest(good, good + bad)
        assert found[name] == pytest.approx(test.statistic, abs=1e-12)
        assert ends[name] == pytest.approx(tuple(test.proportion_ci(method="wilson")))
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(labels == event, chances))


def test_the_brier_score_of_several_classes_is_the_sum_over_them():
    outputs, labels = several_classes(np.random.default_rng(1), 200)
    total, chances = sums(scoring_of(), outputs, labels, sites=3), outputs.softmax(1)
    wanted = sum(metrics.brier_score_loss(labels == at, chances[:, at]) for at in range(4))
    assert scoring_of().metrics(total)["brier"] == pytest.approx(wanted)
    assert scores.binned_errors(total["histogram"]) / 200 == pytest.approx(wanted, abs=1e-3)
    assert "sensitivity" not in scoring_of().metrics(total)


def test_the_interval_of_auroc_is_as_wide_as_delongs():
    outputs, labels = two_classes(np.random.default_rng(1), 2000)
    wins = (outputs[labels == 1, 1][:, None] > outputs[labels == 0, 1]).double()
    variance = sum(wins.mean(at).var() / wins.shape[1 - at] for at in (0, 1))
    low, high = scoring_of().intervals(sums(scoring_of(), outputs, labels, sites=3))["auroc"]
    assert high - low == pytest.approx(2 * 1.96 * float(variance) ** 0.5, rel=0.005)


def test_copies_of_a_patients_row_do_not_narrow_an_interval():
    drawn, scoring = (*two_classes(np.random.default_rng(1), 90), torch.arange(90)), scoring_of()
    once = scoring.intervals(sums(scoring, *drawn))
    thrice = scoring.intervals(sums(scoring, *(at.repeat_interleave(3, 0) for at in drawn)))
    assert np.array(list(thrice.values())) == pytest.approx(np.array(list(once.values())))


@pytest.mark.parametrize("count", [60, 5000])
def test_each_point_of_the_roc_curve_is_that_of_its_threshold(count):
    outputs, labels = two_classes(np.random.default_rng(1), count)
    points = np.array(list(binary.roc(sums(scoring_of(), outputs, labels)["histogram"][1].numpy())))
    positive = outputs.softmax(1)[:, 1].numpy() >= points[:, :1]
    assert points[:, 1] == pytest.approx(positive[:, labels == 1].mean(1))
    assert points[:, 2] == pytest.approx(1 - positive[:, labels == 0].mean(1))
    area = metrics.auc(1 - points[:, 2], points[:, 1])
    assert area == pytest.approx(metrics.roc_auc_score(labels, outputs[:, 1]), abs=2e-3)
    assert (len(points) <= 201, *points[-1, 1:]) == (True, 1, 0)


def test_calibration_is_that_of_the_raw_predictions():
    from sklearn.calibration import calibration_curve

    outputs, labels = two_classes(np.random.default_rng(1), 3000)
    histogram = sums(scoring_of(), outputs, labels, sites=3)["histogram"][1].numpy()
    logits, truth = outputs[:, 1].numpy(), labels.numpy()
    predicted, events, sizes = np.transpose(list(binary.risks(histogram)))
    wanted = calibration_curve(truth, special.expit(logits), n_bins=10, strategy="quantile")
    assert np.stack([events / sizes, predicted]) == pytest.approx(np.stack(wanted), abs=0.01)
    found = binary.calibration(histogram)
    fit = linear_model.LogisticRegression(C=1e12, tol=1e-9).fit(logits[:, None], truth)
    inputs, chances = np.stack([logits**0, logits]), fit.predict_proba(logits[:, None])
    reach = 1.96 * np.linalg.inv(inputs * chances.prod(1) @ inputs.T)[1, 1] ** 0.5
    slope, ends = found["calibration-slope"]
    assert [slope, *ends] == pytest.approx(fit.coef_[0, 0] + np.array([0, -reach, reach]), abs=1e-3)
    shift = optimize.brentq(lambda at: special.expit(logits + at).sum() - truth.sum(), -5, 5)
    assert found["calibration-intercept"][0] == pytest.approx(shift, abs=1e-3)


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0], [1]])
@pytest.mark.parametrize("scale", [0, 1, 1e4])
def test_perfect_constant_and_tiny_samples_get_finite_intervals_and_no_slope(labels, scale):
    outputs = scale * torch.eye(2)[[0, 0, 1, 1]][: len(labels)]
    total = sums(scoring_of(), outputs, torch.tensor(labels))
    found, ends = scoring_of().metrics(total), scoring_of().intervals(total)
    assert ends.keys() == {name for name in found if found[name] is not None}
    assert all(-1e-9 <= low < high <= 1 + 1e-9 for low, high in ends.values())
    assert "calibration-slope" not in binary.calibration(total["histogram"][1].numpy())
