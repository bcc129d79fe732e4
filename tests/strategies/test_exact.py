"""`newton` and `ridge` against scikit-learn and lifelines on the pooled rows."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cohorts import NUMBERS, cohort, inputs_of, settings
from hypothesis import given
from hypothesis import strategies as st
from kit import Losing, assert_same, go_on, raises, weights
from kit import play as play_tiny
from scipy import stats
from sklearn.linear_model import LogisticRegression, Ridge

import fedpeel
from fedpeel import Run
from fedpeel.strategies.exact import least_squares
from fedpeel.strategies.exact.base import halved, whole
from fedpeel.strategies.exact.design import Design
from fedpeel.strategies.exact.iteration import fitted_alone
from fedpeel.strategies.exact.likelihoods import Cox, Linear, Logistic, Multinomial
from fedpeel.tasks.features import features_of
from fedpeel.tasks.scores import added
from fedpeel.testing import harness
from fedpeel.trained import SavedRun

FRAME = cohort()
TRAIN = FRAME[FRAME.split == "train"]
INPUTS = inputs_of(FRAME).loc[TRAIN.index]


def fit(strategy="newton", frame=FRAME, out="run", grid=None, **more):
    table = strategy if isinstance(strategy, dict) else {"name": strategy}
    own = {"strategy" if key == "name" else f"strategy.{key}": at for key, at in table.items()}
    return harness.play(settings(frame, **more) | own | {"out": out}, grid)


def head(run):
    found = weights(run)
    return torch.cat([found["head.weight"], found["head.bias"][:, None]], 1).double().numpy()


def of_sklearn(model):
    return np.column_stack([np.atleast_2d(model.coef_), model.intercept_])


def logistic(labels, penalty, inputs=INPUTS):
    model = LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-13)
    return model.fit(inputs, labels)


def recorded(run, metric):
    return run.metrics[run.metrics.metric == metric].set_index("item").value


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("masked", [False, True])
def test_logistic_regression_is_the_pooled_fit(masked):
    run = fit({"name": "newton", "penalty": 2.5}, **{"secure-aggregation": masked})
    close(head(run), np.vstack([np.zeros(7), of_sklearn(logistic(TRAIN.ill, 2.5))]))
    assert run.summary["rounds"] < 10
    assert run.settings["model"]["name"] == "linear"


def test_a_clients_pre_model_is_its_own_fit():
    run, test = fit(), FRAME[FRAME.split == "test"]
    inputs, right = inputs_of(FRAME), 0
    for site, own in TRAIN.groupby("site"):
        rows = test[test.site == site]
        alone = logistic(own.ill, 1, inputs.loc[own.index])
        right += (alone.predict(inputs.loc[rows.index]) == rows.ill).sum()
    assert run.accuracy["pre"] == pytest.approx(right / len(test))


def test_multinomial_regression_is_the_pooled_fit():
    close(head(fit(label=["grade"])), of_sklearn(logistic(TRAIN.grade, 1)))


def test_each_of_several_labels_gets_its_pooled_fit():
    expected = [of_sklearn(logistic(TRAIN[label], 1)) for label in ("ill", "frail")]
    close(head(fit(task="multilabel")), np.vstack(expected))


@pytest.mark.parametrize("name", ["newton", "ridge"])
def test_linear_regression_predicts_as_the_pooled_fit(name):
    fit({"name": name, "penalty": 3}, task="regression")
    expected = Ridge(alpha=3).fit(INPUTS, TRAIN[["stay", "cost"]]).predict(INPUTS)
    np.testing.assert_allclose(fedpeel.load("run").predict(TRAIN), expected, rtol=1e-6)


LIFELINES = {
    "coefficients": [0.0961516201, -0.489534642, -0.00774147067, 0.766822908, -0.0183170812],
    "errors": [0.00982872235, 0.0846329891, 0.00954043996, 0.190745716, 0.180906563],
    "penalised": [0.0729380004, -0.387257235, -0.0105524582],
    "clustered errors": [0.0102201736, 0.0944180416, 0.0106201496],
}
"""From lifelines 0.30's CoxPHFitter with strata="site", which cannot be installed beside pandas 3.

The penalised fit has penalizer=20 · (n − 1) / n², and the clustered one cluster_col="patient".
"""


def with_dummies(frame):
    dummies = pd.get_dummies(frame.ward, dtype=float, drop_first=True)
    return frame[NUMBERS].join(dummies)


@pytest.mark.parametrize("masked", [False, True])
def test_cox_regression_with_ties_is_lifelines_stratified_fit(masked):
    run = fit({"name": "newton", "penalty": 0}, task="survival", **{"secure-aggregation": masked})
    estimates, errors = np.array(LIFELINES["coefficients"]), np.array(LIFELINES["errors"])
    close(recorded(run, "coefficient"), estimates)
    close(recorded(run, "standard-error"), errors)
    (table,) = run.attachment("exhibits")
    close(table.ratios, np.exp(estimates[:, None] + np.outer(errors, [0, -1.959964, 1.959964])))
    assert table.header[1] == "hazard ratio"


def test_coxs_penalty_is_lifelines_for_standardised_columns():
    run = fit({"name": "newton", "penalty": 20}, task="survival", inputs=NUMBERS)
    close(recorded(run, "coefficient"), LIFELINES["penalised"])


def test_odds_ratios_are_in_the_columns_units_with_wald_intervals():
    run = fit({"name": "newton", "penalty": 0})
    matrix = with_dummies(TRAIN).assign(one=1.0).to_numpy()
    model = logistic(TRAIN.ill, 1e-300, matrix[:, :-1])
    chances = model.predict_proba(matrix[:, :-1]).prod(1)
    errors = np.sqrt(np.diag(np.linalg.inv(matrix.T @ (chances[:, None] * matrix))))
    close(recorded(run, "coefficient"), of_sklearn(model)[0])
    close(recorded(run, "standard-error"), errors)
    (table,) = run.attachment("exhibits")
    assert [row[0] for row in table.rows][2:] == [
        *("pulse", "ward: lung against heart", "ward: skin against heart", "(intercept)")
    ]
    close(table.ratios[0], np.exp(model.coef_[0, 0] + 1.959964 * errors[0] * np.array([0, -1, 1])))


def test_the_odds_are_those_of_the_event():
    words = FRAME.assign(ill=np.where(FRAME.ill, "dead", "well"))
    run = fit(frame=words, event="dead")
    assert run.attachment("exhibits")[0].title == "Odds ratios for dead against well"
    close(recorded(run, "coefficient"), recorded(fit(out="digits"), "coefficient"))


def test_a_linear_models_interval_is_students():
    run = fit({"name": "newton", "penalty": 0}, task="regression", label=["stay"], inputs=["age"])
    line = stats.linregress(TRAIN.age, TRAIN.stay)
    close(recorded(run, "coefficient"), [line.slope, line.intercept])
    close(recorded(run, "standard-error"), [line.stderr, line.intercept_stderr])


def test_repeating_each_patients_row_does_not_narrow_the_intervals():
    once = FRAME.assign(
        patient=[f"p{at}" for at in FRAME.index], time=FRAME.time + FRAME.index / 1e3
    )
    inputs, strategy = [*NUMBERS, "patient"], {"name": "newton", "penalty": 0}
    single = fit(strategy, once, "once", inputs=inputs)
    repeated = fit(strategy, pd.concat([once] * 4), inputs=inputs)
    ratios = recorded(repeated, "standard-error") / recorded(single, "standard-error")
    assert ratios.between(0.85, 1.15).all()
    paired = once.assign(patient=once.site + once.split + (once.index // 10).astype(str))
    run = fit(strategy, paired, "cox", task="survival", inputs=inputs)
    close(recorded(run, "standard-error"), LIFELINES["clustered errors"])


@pytest.mark.parametrize("masked", [False, True])
def test_collinear_columns_are_named_and_leave_the_others_right(masked):
    frame, strategy = FRAME.assign(months=12 * FRAME.age), {"name": "newton", "penalty": 0}
    run = fit(strategy, frame, inputs=[*NUMBERS, "months"], **{"secure-aggregation": masked})
    plain = fit(strategy, out="plain", inputs=NUMBERS)
    rows = run.attachment("exhibits")[0].rows
    assert [row[0] for row in rows if row[1] == "collinear"] == ["age", "months"]
    for metric in ("coefficient", "standard-error"):
        close(recorded(run, metric), recorded(plain, metric).drop("age"))
    close(*(fedpeel.load(at).probabilities(frame) for at in ("run", "plain")))


@pytest.mark.parametrize("task", ["supervised", "survival"])
def test_separation_is_refused_by_its_column_and_a_penalty_cures_it(task):
    """Only some rows are separated: none with the marker is ill, or has an event."""
    marker = (FRAME.ill == 0) & (FRAME.event == 0) & (FRAME.index % 2 == 0)
    frame, keys = FRAME.assign(marker=marker.astype(int)), {"inputs": [*NUMBERS, "marker"]}
    with raises("strategy.separation", "from marker ") as caught:
        fit({"name": "newton", "penalty": 0}, frame, task=task, **keys)
    assert "resume" not in str(caught.value)
    assert recorded(fit(frame=frame, out="cured", task=task, **keys), "coefficient").marker < -1


def test_the_evidence_shrinks_noise_more_than_signal():
    noise = FRAME.assign(ill=np.random.default_rng(1).permutation(FRAME.ill))
    strategy = {"name": "newton", "penalty": "evidence"}
    run = fit(strategy)
    penalty = recorded(run, "penalty").item()
    close(head(run)[1:], of_sklearn(logistic(TRAIN.ill, penalty)))
    assert recorded(fit(strategy, noise, "noise"), "penalty").item() > 10 * penalty


def test_a_fit_that_is_cut_short_says_so_and_resumes_to_the_same_bits():
    stopped = fit(rounds=2, out="stopped")
    assert [at.rows for at in stopped.attachment("exhibits")] == [[]]
    resumed, whole = go_on(stopped.path, rounds=50), fit()
    assert harness.bits(resumed) == harness.bits(whole)
    assert resumed.attachment("exhibits") == whole.attachment("exhibits")
    assert go_on(whole.path, rounds=60).summary["rounds"] == whole.summary["rounds"]


@pytest.mark.parametrize("name", ["newton", "ridge"])
def test_a_site_that_fails_is_never_left_out_of_the_fit(name):
    with raises("round.too-few-answers", "west"):
        fit(name, grid=Losing(train=["west"]))
    assert_same(go_on(Path("run")), fit(name, out="whole"))


@pytest.mark.parametrize("masked", [False, True])
def test_ridge_on_a_frozen_network_is_the_pooled_fit_in_one_round(masked):
    strategy = {"name": "ridge", "penalty": 0.5}
    run = play_tiny("run", strategy=strategy, rounds=5, **{"secure-aggregation": masked})
    saved = SavedRun(run.path)
    parts = [
        features_of(saved.network(), saved.site.batches(at, "train")) for at in saved.site.shares
    ]
    features, labels = (torch.cat(own).numpy() for own in zip(*parts, strict=True))
    expected = Ridge(alpha=0.5).fit(features.astype(float), np.eye(4)[labels])
    close(head(run) / recorded(run, "logit-scale").item(), of_sklearn(expected))
    assert run.summary["rounds"] == 1
    start = saved.network(trained=False).state_dict()
    assert [at for at in start if not start[at].equal(weights(run)[at])] == [
        "head.weight",
        "head.bias",
    ]


def blobs(rows, features, classes, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=rows)
    centres = np.random.default_rng(99).normal(size=(classes, features)) * 1.5 / features**0.5
    inputs = torch.from_numpy(centres[labels] + rng.normal(size=(rows, features)))
    return Design(inputs, torch.from_numpy(labels), torch.zeros(rows))


@pytest.mark.parametrize(("rows", "features", "classes"), [(200, 190, 2), (600, 30, 5)])
def test_ridges_own_penalty_and_scale_are_near_the_best_on_new_samples(rows, features, classes):
    ridges = least_squares.Ridges(least_squares.sums_of(blobs(rows, features, classes), classes))
    new, penalty = blobs(5000, features, classes, seed=1), ridges.best_penalty()

    def accuracy(at):
        return (new.outputs(ridges.coefficients(at)).argmax(1) == new.labels).double().mean()

    def loss(scale):
        outputs = scale * new.outputs(ridges.coefficients(penalty))
        return torch.nn.functional.cross_entropy(outputs, new.labels)

    assert accuracy(penalty) > max(map(accuracy, np.logspace(-2, 5, 15))) - 0.02
    assert loss(ridges.logit_scale(penalty)) < min(map(loss, np.logspace(0, 2, 40))) + 0.02


@given(st.integers(0, 999), st.lists(st.integers(0, 30), max_size=4))
def test_sums_do_not_depend_on_the_partition(seed, cuts):
    design, ends = blobs(30, 3, 3, seed), [0, *sorted(cuts), 30]
    parts = [design[first:end] for first, end in pairwise(ends)]
    coefficients = torch.from_numpy(np.random.default_rng(seed).normal(size=(1, 8)))
    for sums in (
        lambda at: least_squares.sums_of(at, 3),
        lambda at: Multinomial(3, 4).sums(coefficients, at),
    ):
        torch.testing.assert_close(whole(added(halved(sums(at)) for at in parts)), sums(design))


@given(st.integers(0, 999), st.sampled_from([Linear, Logistic, Multinomial, Cox]))
def test_each_gradient_and_hessian_is_that_of_the_loss(seed, kind):
    rng, design = np.random.default_rng(seed), blobs(12, 2, 3, seed)
    labels = torch.from_numpy(np.column_stack([rng.integers(3, size=12), rng.integers(2, size=12)]))
    if kind is not Multinomial:
        own = labels if kind is Cox else labels % 2
        design = Design(design.features, own.double(), torch.arange(12) % 2)
    likelihood = kind({Multinomial: 3, Cox: 1}.get(kind, 2), 3)
    point = torch.from_numpy(rng.normal(size=likelihood.shape))

    def loss(at):
        return likelihood.loss(design.matrix @ likelihood.head(at).T, design).sum()

    sums, hessian = likelihood.sums(point, design), torch.autograd.functional.hessian(loss, point)
    torch.testing.assert_close(sums["gradient"], torch.autograd.functional.jacobian(loss, point))
    torch.testing.assert_close(sums["hessian"], hessian.diagonal(0, 0, 2).movedim(-1, 0))


def test_a_step_that_overshoots_is_halved():
    """Plain Newton steps diverge here: a rare exposure with a very high hazard."""
    exposed = (torch.arange(200) < 4).double()
    times = torch.cat([torch.tensor([1.0, 2, 3, 8]), torch.arange(196) + 3.5]).double()
    design = Design(exposed[:, None], torch.stack([times, torch.ones(200)], 1), torch.zeros(200))
    sums = Cox(1, 2).sums(fitted_alone(Cox(1, 2), design, 1e-9), design)
    assert sums["gradient"].abs().max() < 1e-6 < sums["hessian"][0, 0, 0]


@pytest.mark.parametrize(
    ("code", "changes"),
    [
        ("strategy.needs-all-clients", {"fraction": 0.5}),
        ("strategy.unsuited-task", {"task.loss": "class-weighted"}),
        ("strategy.unsuited-task", {"strategy": "ridge", "task": "survival"}),
        ("strategy.unsolvable-head", {"freeze": ["head"]}),
        ("strategy.too-many-coefficients", {"model": "mlp", "model.widths": [3000]}),
        (
            "strategy.too-many-coefficients",
            {"strategy": "ridge", "model": "mlp", "model.widths": [5000]},
        ),
        ("strategy.cannot-be-protected", {"compression": "int8"}),
        ("strategy.cannot-be-protected", {"dp.epsilon": 3}),
    ],
)
def test_what_has_no_exact_fit_is_refused_before_any_work(code, changes):
    with raises(code):
        fit(**changes)
    assert not Path("run").exists()


@pytest.mark.usefixtures("undrawn")
def test_the_ratios_are_in_the_terminal_and_on_the_page(call):
    settings(FRAME.rename(columns={"dose": "<b>dose"}), inputs=["age", "<b>dose"])
    status, out, _ = call(
        "run", "data=cohort.csv", "data.label=ill", "strategy=newton", "out=run", "engine=inline"
    )
    page = (Run("run").path / "report.html").read_text()
    assert status == 0
    assert "Odds ratios for 1 against 0" in out
    assert "forest plot" in page
    assert "&lt;b&gt;dose" in page
    assert "<b>dose" not in page


@pytest.mark.parametrize("penalty", [1, None])
def test_a_huge_column_does_not_drown_the_others_in_ridge(penalty):
    design = blobs(400, 3, 2)
    design.features[:, 0] = 2e6 + 1e5 * design.features[:, 0]
    fitted = least_squares.Ridges(least_squares.sums_of(design, 2)).fit(penalty, False)
    expected = Ridge(alpha=fitted.penalty).fit(design.features, np.eye(2)[design.labels])
    close(fitted.head[:, :-1], expected.coef_)
    assert fitted.penalty < 400


def test_a_constant_column_gets_no_ratio_from_the_penalty_alone():
    run = fit(
        frame=FRAME.assign(fixed=3), inputs=["age", "fixed"], **{"data.features": ["age", "fixed"]}
    )
    assert [row[1] for row in run.attachment("exhibits")[0].rows][1] == "collinear"


def test_a_class_without_training_rows_is_named():
    frame = FRAME.assign(grade=FRAME.grade.where((FRAME.grade < 2) | (FRAME.split == "test"), 0))
    with raises("strategy.separation", "class 2"):
        fit({"name": "newton", "penalty": 0}, frame, label=["grade"])


def test_init_brings_its_model_for_the_head_to_be_fitted_on():
    fit("fedavg", out="old", rounds=2, model="mlp", **{"model.widths": [5]})
    run = fit("ridge", init="old")
    assert weights(run)["fc1.weight"].equal(weights(Run("old"))["fc1.weight"])
