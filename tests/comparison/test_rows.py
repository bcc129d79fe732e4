"""What a row of a comparison says of its runs."""

from types import SimpleNamespace

import pandas as pd
import pytest
from kit import tiny

import fedpeel
from fedpeel.metrics import Metric
from fedpeel.report.standings import Standing, within_noise

pytestmark = pytest.mark.usefixtures("undrawn")
BRIEF = {"rounds": 1, "analysis.every": 0, "run_reports": False}


def standing(scores, samples):
    partition = pd.DataFrame({"split": ["test"], "samples": [samples]})
    runs = [
        SimpleNamespace(
            score=lambda *_, score=score: score,
            settings={"seed": seed},
            summary={"scores": {}},
            partition=partition,
        )
        for seed, score in enumerate(scores)
    ]
    return Standing("", "", "", runs, Metric("accuracy"), "post")


@pytest.mark.parametrize(
    ("scores", "samples", "is_noise"),
    [
        ([0.95, 0.78], 500, False),  # Student's interval of two seeds is ±108 points
        ([0.95, 0.78], 20, True),
        ([0.95, 0.62], 5000, True),
        ([0.52, 0.52], 50, True),  # one sample in each seed, with an interval of no width
        ([0.52, 0.52], 500, False),
    ],
)
def test_noise_is_judged_by_the_seeds_and_the_samples(scores, samples, is_noise):
    assert (
        within_noise(standing(scores, samples), standing([0.5, 0.5], samples), "post") is is_noise
    )


def test_a_run_with_a_held_out_domain_is_compared_on_it():
    found = fedpeel.compare(**tiny(**BRIEF, **{"data.holdout": ["east", "west"]}))
    assert list(found.table.post_mean) == [
        at.score("accuracy", "post", "unseen") for at in found.runs
    ]
    assert set(found.table.split) == {"unseen"}


def test_every_runs_notes_and_budget_reach_the_comparison():
    methods = [{"label": "plain"}, {"label": "private", "dp": {"epsilon": 8}}]
    found = fedpeel.compare(**tiny(**BRIEF), methods=methods)
    assert found.table.epsilon.tolist() == pytest.approx([float("nan"), 8], abs=0.05, nan_ok=True)
    assert "private: ε covers" in (found.path / "report.html").read_text()


def test_fedara_has_its_authors_start_unless_it_is_compared_with_other_methods():
    settings = tiny(**BRIEF, model="cnn1", data="demo", **{"data.size": 16, "data.limit": 48})
    for strategies, ranks in ((["fedara"], [0.15]), (["fedara", "local"], [0, None])):
        runs = fedpeel.compare(**settings | {"strategy": strategies, "out": "both"}).runs
        assert [run.settings["model"].get("initial-rank") for run in runs] == ranks


def test_no_sites_gain_is_stated_against_a_baseline_that_was_not_tuned():
    found = fedpeel.compare(**tiny(**BRIEF, strategy=["local", "fedavg"], lr=[0.001, 0.1]))
    assert "training alone" not in (found.path / "report.html").read_text()
