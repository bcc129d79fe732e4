"""`auto`: what it tries, what each site keeps, and when it stops."""

import math
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cohorts import NUMBERS, cohort, settings
from kit import Losing, assert_same, go_on, play
from sklearn.linear_model import Ridge
from torch import nn

import fedpeel
from fedpeel.experiment import Experiment, gather
from fedpeel.report.views import latest_by
from fedpeel.strategies import Auto
from fedpeel.strategies.auto import own_head
from fedpeel.strategies.auto.validation import Holdout, Verdict, difference
from fedpeel.strategies.exact import least_squares
from fedpeel.strategies.exact.design import Design
from fedpeel.strategies.exact.likelihoods import Linear
from fedpeel.strategies.server import Clock
from fedpeel.testing import harness
from fedpeel.testing.device import stand_in_device

QUICK = {"strategy": "auto", "model": "skip-mlp", "model.widths": [16], "batch-size": 64}


def auto(frame, out="run", grid=None, **more):
    return harness.play(settings(frame, **QUICK | more) | {"out": out}, grid)


def tried(run):
    table = run.attachment("exhibits")[0]
    return pd.DataFrame(table.rows, columns=table.header).set_index("trial")


def kept(run):
    return {site: (model, w) for site, model, w in run.attachment("exhibits")[1].rows}


def ring(rows=900):
    """No linear model is better than a guess here."""
    frame = cohort(rows)
    distance = ((frame.age - 62) / 10) ** 2 + (frame.dose - 5.2) ** 2
    return frame.assign(ill=(distance > distance.median()).astype(int))


@pytest.mark.parametrize(
    ("task", "metric"),
    [
        ("supervised", "auroc"),
        ("regression", "r2"),
        ("multilabel", "auroc"),
        ("survival", "c-index"),
    ],
)
def test_on_a_linear_truth_it_tries_all_and_is_level_with_the_pooled_fit(task, metric):
    run = auto(cohort(), task=task)
    pooled = harness.play(settings(cohort(), task=task, strategy="newton", out="pooled"))
    assert (tried(run).rounds != "").all()
    assert {model for model, _ in kept(run).values()} == {"exact fit"}
    assert run.score(metric, "post") > pooled.score(metric, "post") - 0.02
    assert run.summary["rounds"] < run.settings["rounds"]


@pytest.mark.parametrize("masked", [False, True])
def test_where_no_line_fits_the_sites_keep_a_trained_model(masked):
    run = auto(ring(), **{"secure-aggregation": masked, "batch-size": 32})
    assert min(run.accuracy["post"], run.accuracy["global"]) > 0.85
    assert float(tried(run).change["fine-tuning"].split()[0]) < 0
    assert len(run.attachment("exhibits")) == (1 if masked else 2)
    test = ring().query("split == 'test' and site == 'east'")
    said = fedpeel.load("run", client="east").predict(test)
    assert np.mean(np.array(said).astype(int) == test.ill) > 0.85


def test_a_site_whose_effects_are_reversed_fits_its_own_samples():
    frame = cohort(1200)
    frame.loc[frame.site == "north", "stay"] *= -1
    run = auto(frame, task="regression", label=["stay"], rounds=2)
    assert float(kept(run)["north"][1]) < 0.05
    ridge = auto(frame, "ridge", task="regression", label=["stay"], strategy="ridge")
    own, plain = (latest_by(at, "client", "r2") for at in (run, ridge))
    assert (own.post > plain.pre - 0.03).all()
    assert plain.post["north"] < 0


def test_it_does_not_stop_while_the_held_out_loss_still_falls():
    run = auto(ring(), **{"strategy.validation-rounds": 1})
    losses = run.metrics.query("metric == 'validation-loss' and item == 'fine-tuning'").value
    assert len(losses) > 10
    assert losses.iloc[-3:].min() > losses.iloc[:-3].min() - 0.002


def test_a_given_rate_is_used_as_it_is():
    assert set(tried(auto(cohort(), lr=0.07)).lr) == {"", "0.07"}


def test_a_rate_that_diverges_is_lowered():
    run = auto(cohort(), task="regression", lr=30)
    assert set(run.clients.status) == {"ok"}
    assert tried(run).lr["fine-tuning"].startswith("30, 10, 3.3")
    assert run.score("r2", "post") > 0.4


def test_stopping_at_any_step_changes_no_bit():
    frame, keys = (
        ring(300),
        {"analysis.every": 0, "evaluate.every": 1, "analysis.studies": [], "epochs": 1},
    )
    whole = auto(frame, "whole", rounds=99, **keys)
    run = auto(frame, rounds=1, **keys)
    for rounds in [*range(2, whole.summary["rounds"], 7), 99]:
        run = go_on(run.path, rounds=rounds)
    assert_same(run, whole)


def test_a_site_that_misses_rounds_still_ends_with_a_model():
    class Flaky(Losing):
        def handle(self, message):
            self.lost = {"train": ["west"]} if len(self.kinds) % 5 < 2 else {}
            return super().handle(message)

    run = auto(cohort(), grid=Flaky())
    assert set(run.clients.status) > {"ok"}
    assert run.score("auroc", "post") > 0.7


def test_time_ends_a_trial_and_keeps_the_next_from_beginning(monkeypatch):
    starts = iter(range(0, 9999, 30))

    def clock(*_):
        """Every round takes 30 seconds, and the exact fit's clients compute for only a few."""
        before = next(starts)
        return Clock(before, longest_work=5 if before < 300 else 35, began=time.monotonic() - 30)

    monkeypatch.setattr("fedpeel.server.run.Clock", clock)
    run = auto(ring(), epochs=1, **{"strategy.minutes": 12})
    outcomes = tried(run).outcome
    assert outcomes["fine-tuning"] == "its time was up"
    assert outcomes["personal training"].startswith("not tried: too little time")
    assert run.summary["rounds"] <= 24
    assert any("strategy.minutes=12" in note for note in run.summary["notes"])


def test_random_features_get_only_personal_training_with_a_chosen_rate():
    keys = {"data": "fedpeel.testing.toys:pictures", "engine": "inline", "threads": 1}
    keys |= {"data.limit": 160, "epochs": 1}
    run = harness.play(keys | {"strategy": "auto", "out": "run"})
    assert list(tried(run).rounds == "") == [True, True, False]
    assert run.accuracy["post"] > 0.8
    assert (run.layers.query("metric == 'parameter_l1'").value > 0).any()


def test_every_step_keeps_its_tensors_on_one_device(monkeypatch):
    monkeypatch.setattr(Verdict, "favours_new", lambda *_: True)
    monkeypatch.setattr("fedpeel.strategies.auto.search._PATIENCE", 0)
    monkeypatch.setattr("fedpeel.strategies.auto.search._SGD_RATES", (0.1,))
    monkeypatch.setattr("fedpeel.strategies.auto.exact_trial._MOST_STEPS", 1)
    with stand_in_device() as device:
        keys = {"strategy.validation-rounds": 1, "epochs": 1, "analysis.every": 0}
        run = auto(cohort(90), device=device, **keys)
    assert set(run.clients.status) == {"ok"}
    assert set(tried(run)["kept by sites"]) == {"0", "3"}


def test_an_instance_gets_the_same_defaults_as_its_name():
    run = play("run", strategy=Auto(minutes=3), rounds=1)
    assert run.settings["strategy"]["choose-lr"] is False
    assert run.settings["strategy"]["minutes"] == 3


def test_a_patients_rows_are_all_held_out_or_none(monkeypatch):
    frame, seen = (
        pd.concat([cohort(150).assign(patient=lambda at: "p" + at.index.astype(str))] * 3),
        [],
    )
    split = Holdout.split

    def watched(self, data):
        seen.append([data.inputs[part.order, 0].unique() for part in split(self, data)])
        return split(self, data)

    monkeypatch.setattr(Holdout, "split", watched)
    auto(frame, task="regression", inputs=[*NUMBERS, "patient"], rounds=3)
    assert any(len(held) for held, _ in seen)
    assert all(torch.isin(held, rest).sum() <= 1 for held, rest in seen)  # two may share an age


def test_a_fold_is_left_out_exactly(monkeypatch):
    monkeypatch.setattr(own_head, "_WEIGHTS", {0.3: 1.0})
    monkeypatch.setattr(own_head, "_PENALTIES", (1.0,))
    values = torch.randn(90, 7, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    everybody = Design(values[:, :5], values[:, 5:], torch.zeros(90))
    facts = {"penalty": torch.tensor(2.0), "scale": torch.tensor(1.0)}
    holdout, pooled = Holdout(torch.arange(30), 0.2), least_squares.sums_of(everybody, 2) | facts
    own = least_squares.sums_of(everybody[:30], 2)
    head = own_head.by_ridge(everybody[:30], own, holdout, Linear(2, 6), pooled, is_in_it=True)
    weights = np.where(np.arange(90) < 30, 1, 0.3)
    whole = Ridge(alpha=2).fit(values[:, :5], values[:, 5:], weights)
    np.testing.assert_allclose(head.coefficients[:, :-1], whole.coef_, atol=1e-6)
    weights[[3, 13, 23]] = 0
    without = Ridge(alpha=2).fit(values[:, :5], values[:, 5:], weights)
    np.testing.assert_allclose(head.outputs[3::10], without.predict(values[3:30:10, :5]), atol=1e-6)


def test_a_small_site_follows_the_others_and_a_large_one_its_own_samples():
    rng = np.random.default_rng(0)

    def site(samples, mean):
        holdout, changes = Holdout(torch.arange(5 * samples), 0.2), rng.normal(size=samples)
        changes = torch.from_numpy(0.5 * (changes - changes.mean()) + mean)
        by_fold = torch.zeros(10).double().index_add(0, holdout.folds[holdout.held], changes)
        return difference(by_fold, torch.zeros(10), holdout)

    small, large, others = site(6, -0.3), site(500, -0.1), [site(400, 0.1) for _ in range(5)]
    verdict = Verdict.of(small + large + sum(others))
    assert verdict.error == pytest.approx(0.5 / math.sqrt(2506), rel=0.3)
    assert [verdict.favours_new(own) for own in (small, large, others[0])] == [False, True, False]
    assert not verdict.favours_new()


def test_the_global_model_has_the_observed_risk_whichever_trial_made_it():
    frame = cohort(900)
    frame["ill"] &= frame.index % 7 == 0
    run = auto(frame, model="mlp", lr=0.1, rounds=6)
    assert tried(run).rounds["exact fit"] == ""
    risks = np.asarray(fedpeel.load("run", client="global").probabilities(frame))[:, 1]
    assert risks.mean() == pytest.approx(frame.ill.mean(), abs=0.02)


def test_the_global_model_is_the_best_so_far_after_any_round():
    run = auto(cohort(), **{"evaluate.every": 1})
    rows = run.metrics.query("metric == 'auroc' and stage == 'global' and client == domain == ''")
    assert len(rows) >= run.summary["rounds"]
    assert rows.value.min() > 0.75


def test_a_site_with_far_targets_is_not_taken_for_a_divergence():
    frame = cohort(900)
    frame.loc[frame.index < 20, "site"] = "icu"
    frame.loc[frame.site == "icu", "stay"] += 200
    run = auto(frame, task="regression", label=["stay"], lr=0.01, rounds=6)
    assert tried(run).lr["fine-tuning"] == "0.01"


def test_a_model_with_one_logit_goes_through_every_trial():
    network = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
    run = harness.play(settings(cohort(), strategy="auto", model=network, out="run"))
    assert (tried(run).rounds != "").all()
    assert run.score("auroc", "post") > 0.7


def test_many_small_sites_together_can_choose_a_trained_model():
    assert (
        auto(
            ring(400), partition="iid", clients=16, lr=0.3, rounds=24, **{"batch-size": 8}
        ).accuracy["post"]
        > 0.75
    )


@pytest.mark.parametrize("strategy", ["auto", "newton"])
def test_patience_does_not_cut_a_method_that_stops_by_itself(strategy):
    keys = {"strategy": strategy, "data.validation": 0.2, "evaluate.every": 1}
    patient, plain = auto(cohort(), patience=1, **keys), auto(cohort(), "plain", **keys)
    assert patient.attachment("exhibits") == plain.attachment("exhibits")


@pytest.mark.parametrize(
    ("old", "new"),
    [("ridge", "fedavg"), ("ridge", "newton"), ("fedavg", "auto"), ("auto", "ridge")],
)
def test_another_strategy_on_a_runs_file_gets_its_own_defaults(old, new):
    keys = settings(cohort(120), seed=5)
    del keys["evaluate.every"]
    harness.play(keys | {"strategy": old, "out": "old", "analysis.samples": 8})
    changed = Experiment.from_flat(gather(Path("old/experiment.toml"), {"strategy": new}))
    fresh = Experiment.from_flat(gather(None, keys | {"strategy": new, "analysis.samples": 8}))
    for key in ("rounds", "model", "strategy", "evaluate", "analysis", "min_progress", "seed"):
        assert getattr(changed, key) == getattr(fresh, key), key
