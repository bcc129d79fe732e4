"""Intervals, subgroups, curves, the cohort and the model card of a simulated run."""

import html
import json
from pathlib import Path

import hospitals
import numpy as np
import pandas as pd
import pytest
from kit import go_on, manifest, play, raises
from markdown_it import MarkdownIt
from scipy import stats
from sklearn import metrics
from test_promises import unpack

import fedpeel
from fedpeel.report.run_page import write_report
from fedpeel.runs import manifest as manifests
from fedpeel.trained import SavedRun
from fedpeel.trained.card import card_of


def patients():
    rows = hospitals.table(600).rename(columns={"ill": "label"})
    rows["site"] = np.resize(hospitals.NAMES, 600)
    rows["split"] = ["train"] * 360 + ["test"] * 240
    rows["smoker"] = np.random.default_rng(1).integers(2, size=600)
    rows.loc[::10, "pulse"] = np.nan
    return rows


def trained(rows=None, out="run", **settings):
    (patients() if rows is None else rows).to_csv("rows.csv", index=False)
    usual = {"data": "rows.csv", "model": "mlp", "rounds": 2, "lr": 0.1, "analysis.every": 0}
    return play(out, **usual | settings)


def wilson(right):
    return tuple(stats.binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson"))


def test_sites_and_subgroups_are_scored_with_the_models_that_the_run_leaves():
    by = ["Sex", "smoker", "age:50:65", "pulse"]
    settings = {"keep": "best", "data.validation": 0.3, "rounds": 6, "lr": 1.0, "metric": "brier"}
    run = trained(**settings, **{"evaluate.by": by, "evaluate.threshold": 0.3})
    validated = run.metrics.query("split == 'validation' and stage == 'post' and metric == 'brier'")
    best = validated.query("client == '' and domain == ''").set_index("round").value.idxmin()
    assert run.summary["model_round"] == best < 6
    test = patients().query("split == 'test'")
    test = test.assign(
        risk=fedpeel.load("run").probabilities(test)[:, 1].numpy(), ill=test.label == "yes"
    )
    found = run.estimates().set_index(["client", "domain", "subgroup", "metric"]).sort_index()
    for client, subgroup, query in [
        ("", "", "age > 0"),
        ("north", "", "site == 'north'"),
        ("", "sex = f", "sex == 'f'"),
        ("", "smoker = 1", "smoker == 1"),
        ("", "50 ≤ age < 65", "50 <= age < 65"),
        ("", "pulse ≥ 75", "pulse >= 75"),
        ("", "pulse missing", "pulse != pulse"),
    ]:
        rows, own = test.query(query), found.loc[client, "", subgroup]
        assert set(own.samples) == {len(rows)}
        assert own.value["brier"] == pytest.approx(metrics.brier_score_loss(rows.ill, rows.risk))
        assert own.value["auroc"] == pytest.approx(
            metrics.roc_auc_score(rows.ill, rows.risk), abs=0.005
        )
        ends = run.interval("sensitivity", client=client, subgroup=subgroup)
        assert ends == pytest.approx(wilson(rows.risk[rows.ill] >= 0.3))
    assert run.interval("auroc", "global") == run.interval("auroc")
    assert (run.interval("auroc", "pre"), run.interval("nothing")) == (None, None)


def test_the_global_model_has_intervals_of_its_own_and_a_card_says_whose_scores_it_has():
    run = trained(strategy="ditto")
    test = patients().query("split == 'test'")
    right = np.array(fedpeel.load("run", client="global").predict(test)) == test.label
    assert run.interval("accuracy", "global") == pytest.approx(wilson(right))
    assert run.interval("brier", "global") != run.interval("brier")
    common, own = (card_of(SavedRun("run"), at, Path("m.onnx")) for at in ("global", "north"))
    assert f"| accuracy | {right.mean():.1%} (" in common
    assert ("Only the scores of north" in own, "Only the scores" in common) == (True, False)


def test_a_patients_rows_count_as_one_patient():
    rows = patients().assign(patient=[f"p{at}" for at in range(600)])
    run = trained(rows.loc[rows.index.repeat(3)], **{"data.group": "patient"})
    test = rows.query("split == 'test'")
    right = np.array(fedpeel.load("run").predict(test)) == test.label
    assert run.interval("accuracy") == pytest.approx(wilson(right))


@pytest.mark.parametrize(
    ("settings", "code", "named"),
    [
        ({"evaluate.by": "smokr"}, "data.no-such-column", "Did you mean `smoker`?"),
        ({"evaluate.by": "sex", "data.drop": "sex"}, "data.no-such-column", "`sex`"),
        ({"evaluate.by": "sex:1"}, "settings.conflict", "categories"),
        ({"evaluate.by": ["age", "Age:50"]}, "settings.invalid", "once"),
        ({"evaluate.by": "age", "data.categorical": "age"}, "settings.conflict", "subgroups"),
        ({"evaluate.threshold": 1}, "settings.invalid", "evaluate.threshold"),
        ({"evaluate.threshold": 0.2, "data": "demo"}, "settings.conflict", "two classes"),
        ({"metric": "ppv", "data": "demo"}, "settings.conflict", "two classes"),
        ({"evaluate.by": "sex", "data": "demo"}, "settings.conflict", "images"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_any_work(settings, code, named):
    with raises(code, named):
        trained(**settings)
    assert not Path("run").exists()


def test_the_cohort_is_that_of_the_training_rows(undrawn):
    run = trained(**{"evaluate.by": "sex"})
    cohort = run.cohort.query("split == 'train'").set_index(["client", "kind", "variable", "level"])
    for client, query in (
        ("", "split == 'train'"),
        ("west", "split == 'train' and site == 'west'"),
    ):
        rows, own = patients().query(query), cohort.sort_index().loc[client]
        wanted = [rows.pulse.count(), rows.pulse.isna().sum(), rows.pulse.mean(), rows.pulse.std()]
        found = own.loc["input", "pulse", ""][["samples", "missing", "mean", "sd"]]
        assert list(found) == pytest.approx(wanted)
        assert own.samples["input", "sex", "f"] == (rows.sex == "f").sum()
        assert own.samples["input", "smoker", "1"] == rows.smoker.sum()
        assert own.samples["outcome", "", "yes"] == (rows.label == "yes").sum()
    page = html.unescape(write_report(run).read_text("utf-8"))
    low, high = run.interval("auroc", subgroup="sex = m")
    assert f"({100 * low:.1f} to {100 * high:.1f})" in page
    assert f"{rows.age.mean():.1f} ± {rows.age.std():.1f}" in page
    roc, risks = (pd.read_csv(f"run/figures/{name}.csv") for name in ("roc", "calibration"))
    area = metrics.auc(1 - roc.specificity, roc.sensitivity)
    assert (area, risks.samples.sum()) == (pytest.approx(run.score("auroc", "post"), abs=1e-3), 240)


def test_many_classes_get_intervals_but_no_curves_and_no_cohort(undrawn):
    run = play("run", rounds=1, **{"analysis.every": 0})
    write_report(run)
    assert run.estimates().low.notna().any()
    assert (list(Path("run").rglob("roc.*")), run.cohort.empty) == ([], True)


def test_evaluate_gives_the_runs_intervals_and_takes_another_threshold(call):
    run = trained(**{"evaluate.by": "sex"})
    said = call("evaluate", "run", "data=rows.csv")[1]
    for subgroup in ("", "sex = f"):
        assert (
            "{:.1%} to {:.1%}".format(*run.interval("auroc", subgroup=subgroup)).replace("%", "")
            in said
        )
    said = call("evaluate", "run", "data=rows.csv", "threshold=0.2", "by=smoker")[1]
    assert ("smoker = 1" in said, "p(yes) ≥ 0.2" in said) == (True, True)


def test_names_stay_text_in_the_card_and_an_edited_card_is_kept(call):
    odd = "<b>*x*</b> | [a](b) `c` #"
    rows = patients().replace({"sex": {"f": odd}, "site": {"west": "1. _w_"}})
    trained(rows.rename(columns={"pulse": "![p](q)"}), **{"evaluate.by": "sex"})
    assert call("export", "run")[0] == 0
    card = Path("run/model-card.md").read_text("utf-8")
    page = MarkdownIt().enable("table").render(card)
    assert [tag for tag in ("<b>", "<em>", "<a ", "<img", "<code>", "<ol>") if tag in page] == []
    assert (f"sex = {odd}" in html.unescape(page), str(Path.cwd()) in card) == (True, False)
    Path("run/model.onnx").unlink()
    Path("run/model-card.md").write_text("mine")
    assert call("export", "run")[2].endswith("[export.file-exists]\n")
    assert Path("run/model-card.md").read_text() == "mine"


def test_a_resume_renews_the_intervals_and_fills_in_a_setting_that_the_run_lacks():
    run = trained(**{"evaluate.by": "sex"})
    stored = {key: value for key, value in manifest(run).items() if key != "sha256"}
    del stored["settings"]["evaluate"]["every"]
    stored["sha256"] = manifests._checksum(stored)
    Path("run/checkpoint/manifest.json").write_text(json.dumps(stored))
    resumed, unbroken = (
        go_on("run", rounds=3),
        trained(out="other", rounds=3, **{"evaluate.by": "sex"}),
    )
    pd.testing.assert_frame_equal(resumed.estimates(), unbroken.estimates())
    pd.testing.assert_frame_equal(resumed.cohort, unbroken.cohort)


@pytest.mark.parametrize("name", ["images", "misread"])
def test_a_run_of_an_earlier_release_is_exported_with_a_card(name, call):
    unpack("5553aef")
    run = fedpeel.Run(name)
    status, _, errors = call("export", name, f"client={run.clients.client[0]}", "out=old.onnx")
    assert (status, run.interval("accuracy"), run.cohort.empty) == (0, None, True), errors
    assert f"| accuracy | {run.accuracy['post']:.1%} |" in Path("old-card.md").read_text("utf-8")


def brier(outputs, labels):
    return (outputs.softmax(1)[:, 1] - labels).abs()


def test_an_own_metric_takes_the_place_of_a_built_in_score_and_of_its_interval():
    run, test = trained(metric=brier), patients().query("split == 'test'")
    errors = fedpeel.load("run").probabilities(test)[:, 1].numpy() - (test.label == "yes")
    assert run.score("brier", "post") == pytest.approx(errors.abs().mean())
    assert (run.interval("brier"), run.interval("auroc") is None) == (None, False)
