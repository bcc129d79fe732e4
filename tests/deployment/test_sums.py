"""The exact fits at sites: equal to a simulation's, and never sent unmasked by default."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from cohorts import NUMBERS, OUTCOMES, cohort, settings
from kit import raises
from sites import Private, hook_of

import fedpeel
from fedpeel.deployment.federation.submission import Submission
from fedpeel.deployment.site.policy import Policy
from fedpeel.testing import harness

pytestmark = pytest.mark.usefixtures("app")
FRAME = cohort(600)
MASKED = {"secure-aggregation": True}


def sites_for(task="supervised", **policies):
    for site, rows in FRAME.groupby("site"):
        rows[["split", *NUMBERS, "ward", *OUTCOMES[task]]].to_csv(f"{site}.csv", index=False)
    return Private({site: Path(f"{site}.csv").resolve() for site in set(FRAME.site)}, **policies)


def run_on(sites, strategy, task="supervised", **more):
    keys = {"data.size": None, "data.label": OUTCOMES[task], "model": "linear", "rounds": 20}
    keys |= {"evaluate.every": 99, "analysis.every": 0}
    return sites.run_on("run", strategy=strategy, task=task, **keys | more)


@pytest.mark.parametrize(
    ("strategy", "task"),
    [("newton", "survival"), ("newton", "supervised"), ("ridge", "regression")],
)
def test_under_masks_the_sites_get_the_pooled_fit(strategy, task):
    """They round their counts, so their scaling differs a little. That changes no prediction."""
    table, sites = {"name": strategy, "penalty": 0}, sites_for(task)
    run = run_on(sites, table, task, **MASKED)
    pooled = harness.play(
        settings(FRAME, task, strategy=strategy, out="pooled") | {"strategy.penalty": 0}
    )
    found, expected = (fedpeel.load(at.path) for at in (run, pooled))
    found, expected = (at(at.prepare(FRAME)) for at in (found, expected))
    if task == "survival":
        found, expected = found - found.mean(), expected - expected.mean()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert "sums" not in {output for entry in sites.entries for output in entry.sent}


@pytest.mark.parametrize("strategy", ["newton", "ridge", "pfedfda"])
def test_unmasked_sums_are_refused_before_any_work(strategy):
    sites = sites_for()
    with raises("federation.site-did-not-register", "secure-aggregation=true"):
        run_on(sites, strategy)
    assert not any(hook_of(down.header) for down, _ in sites.exchanges)


def test_a_site_can_allow_unmasked_sums():
    allowed = {"outputs": [*Policy().outputs, "sums"]}
    sites = sites_for(**dict.fromkeys(FRAME.site, allowed))
    assert run_on(sites, "ridge").accuracy["post"] > 0.6
    assert "sums" in {output for entry in sites.entries for output in entry.sent}


@pytest.mark.parametrize("masked", [False, True])
def test_auto_tries_the_exact_fit_only_where_sums_may_leave(masked):
    sites = sites_for("regression")
    run = run_on(sites, "auto", "regression", rounds=4, **{"secure-aggregation": masked})
    assert set(run.clients.status) == {"ok"}
    outcome = run.attachment("exhibits")[0].rows[0][1]
    assert outcome.startswith("ridge" if masked else "not tried: the sites send sums only under")
    assert "sums" not in {output for entry in sites.entries for output in entry.sent}


@pytest.mark.parametrize(
    ("words", "masked"),
    [
        (["strategy=newton"], True),
        (["strategy=ridge", "secure-aggregation=false"], False),
        (["strategy=fedavg"], False),
    ],
)
def test_submit_turns_masks_on_for_an_exact_fit(words, masked):
    signed = Submission.of(words, Path("runs")).settings
    assert (str(signed.get("secure-aggregation")).lower() == "true") == masked


def test_autos_held_out_losses_obey_min_count_and_the_output_scores():
    silent = {"outputs": [each for each in Policy().outputs if each != "scores"]}
    sites = sites_for(east={"min-count": 20}, north=silent, west={"min-count": 20})
    run_on(sites, "auto", rounds=1)
    sent = {
        down.header.client: up.payload["validation"].tolist()
        for down, up in sites.exchanges
        if hook_of(down.header)
    }
    assert sent["north"] == sent["west"] == [0, 0]
    assert sent["east"][0] in (40, 60)


def test_a_column_whose_sums_would_show_a_patients_row_is_refused():
    sites = sites_for()
    for site in set(FRAME.site):
        rows = pd.read_csv(f"{site}.csv").assign(marker=0, common=lambda at: at.index % 9 // 8)
        first = rows.index[rows.split == "train"][0]
        rows.loc[first, ["assay", "marker"]] = 77.25, int(site == "east")
        rows.to_csv(f"{site}.csv", index=False)
    with raises("strategy.sparse-column", "in assay, marker that"):
        run_on(sites, "newton", **MASKED)
    assert not any(hook_of(down.header) for down, _ in sites.exchanges)
    run = run_on(sites, "auto", rounds=1, **MASKED)
    assert "assay, marker" in run.attachment("exhibits")[0].rows[0][1]
    assert "masked sums" not in {output for entry in sites.entries for output in entry.sent}
    shutil.rmtree("run")
    dropped = run_on(sites, "ridge", **MASKED | {"data.drop": ["assay", "marker"]})
    assert dropped.summary["status"] == "finished"
