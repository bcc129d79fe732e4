"""What a simulated run's ε covers besides its steps: scaling, patients, δ and other runs."""

import json
import re
from pathlib import Path

import hospitals
import numpy as np
import pytest
from kit import play, raises, tiny

import fedpeel
from fedpeel import accounting
from fedpeel.accounting import Mechanism
from fedpeel.training import dp_sgd

TABLE = {"data": "rows.csv", "model": "mlp", "clients": 2, "rounds": 1, "dp.epsilon": 1}
SCHEMA = {"data.schema": "study.toml"}


@pytest.fixture(autouse=True)
def study():
    hospitals.table().to_csv("rows.csv", index=False)
    Path("study.toml").write_text(hospitals.SCHEMA)


def history(run):
    charges = json.loads((run.path / "privacy.json").read_text())["charges"]
    return tuple(map(Mechanism._make, charges["client-0"]))


def test_a_private_model_has_only_the_declared_scaling():
    with raises("privacy.needs-schema", "age, pulse, sex"):
        play("run", **TABLE, **{"data.label": "ill"})
    play("run", **TABLE | SCHEMA)
    age, _, sex = fedpeel.load("run").preparation.columns
    assert (age.mean, age.scale, age.flag_missing, sex.categories) == (60, 25, True, ("f", "m"))


def test_a_private_regression_needs_the_range_of_its_target():
    np.savez("data.npz", x=np.random.default_rng(0).random((80, 3), "float32"), y=np.arange(80) / 3)
    settings = TABLE | {"data": "data.npz", "task": "regression"}
    with raises("privacy.needs-schema", "the label"):
        play("run", **settings)
    Path("study.toml").write_text("label.range = [0, 40]")
    play("run", **settings | SCHEMA)
    target = fedpeel.load("run").preparation.target
    assert (target.means, target.scales) == ((20,), (10,))


@pytest.mark.parametrize("key", ["init", "model.weights"])
def test_epsilon_includes_the_runs_that_a_model_starts_from(key):
    def start(run):
        return {key: str(run.path if key == "init" else run.path / "model.safetensors")}

    runs = [play("0", **TABLE | SCHEMA)]
    for out in "12":
        runs.append(play(out, **TABLE | SCHEMA | start(runs[-1])))
    for count, run in enumerate(runs, start=1):
        expected = accounting.epsilon_of(history(runs[0]) * count, 1e-5)
        assert run.summary["privacy"]["epsilon"] == pytest.approx(expected, rel=1e-3)
    noiseless = play("noiseless", init="0", **TABLE | SCHEMA | {"dp.epsilon": None})
    with raises("privacy.start-not-private", key):
        play("run", **TABLE | SCHEMA | start(noiseless))
    hospitals.table(seed=1).to_csv("other.csv", index=False)
    other = play("run", **TABLE | SCHEMA | start(noiseless) | {"data": "other.csv"})
    assert other.summary["privacy"]["epsilon"] == pytest.approx(
        runs[1].summary["privacy"]["epsilon"], rel=0.02
    )


def test_a_comparison_states_what_its_runs_have_spent_together():
    settings = tiny(**TABLE | SCHEMA) | {"lr": [0.01, 0.03, 0.1], "run-reports": False}
    done = fedpeel.compare(out="all", quiet=True, **settings)
    (stated,) = re.findall(r"3 private runs .*? ε = ([\d.]+)", Path("all/report.html").read_text())
    expected = accounting.epsilon_of(history(done.runs[0]) * 3, 1e-5)
    assert float(stated) == pytest.approx(expected, rel=0.01)


def test_a_step_has_at_most_one_row_of_a_patient_and_each_patient_at_the_charged_rate():
    groups = np.random.default_rng(0).permutation(np.repeat([7, 3, 9, 4], [1, 2, 5, 40]))
    drawn = dp_sgd._one_row_of_each(bytes(32), groups, Mechanism(1.0, 0.3, 4000))
    assert all(len(set(groups[rows])) == len(rows) for rows in drawn)
    chances = np.bincount(np.concatenate(drawn), minlength=len(groups)) / 4000
    assert chances == pytest.approx(0.3 / np.bincount(groups)[groups], abs=0.02)


def test_with_patients_they_are_what_is_sampled_and_stated(monkeypatch):
    hospitals.table(400).assign(patient=np.arange(400) // 5).to_csv("rows.csv", index=False)
    sampled, draw = [], dp_sgd._poisson_batches
    monkeypatch.setattr(dp_sgd, "_poisson_batches", lambda *at: sampled.append(at[1]) or draw(*at))
    run = play("run", **TABLE | SCHEMA)
    assert (run.summary["privacy"]["unit"], sampled) == ("patient", [30, 30])
    assert history(run)[0].rate == 16 / 30


def test_delta_is_well_below_one_over_the_number_of_samples():
    np.savez(
        "data.npz",
        x=np.random.default_rng(0).random((16_000, 2), "float32"),
        y=np.arange(16_000) % 2,
    )
    run = play("run", **TABLE | {"data": "data.npz", "batch-size": 4000})
    assert run.summary["privacy"]["delta"] == run.settings["dp"]["delta"] == 1e-6


def test_privacy_turns_off_a_saved_experiments_analysis_and_always_the_studies():
    studies = {"analysis.every": 1, "analysis.studies": ["tsne", "probes"]}
    plain = play("plain", **TABLE | SCHEMA | studies | {"dp.epsilon": None})
    assert not plain.embeddings.empty
    run = fedpeel.run("plain/experiment.toml", dp={"epsilon": 1}, out="saved", quiet=True)
    assert (run.layers.empty, run.embeddings.empty) == (True, True)
    run = play("asked", **TABLE | SCHEMA | studies)
    assert (run.layers.empty, run.embeddings.empty) == (False, True)


def test_the_default_rate_follows_epsilon_and_the_models_size_and_a_given_one_stays():
    settings = {key: value for key, value in tiny(**TABLE | SCHEMA).items() if key != "lr"}

    def rate(out, **more):
        return fedpeel.run(quiet=True, **settings | more | {"out": out}).settings["lr"]

    small = rate("small", **{"dp.epsilon": 0.5})
    size = sum(each.numel() for each in fedpeel.load("small").network.parameters())
    assert small == pytest.approx(9 * 0.5 / size**0.5, rel=0.05)
    assert rate("large", **{"dp.epsilon": 8, "dp.clip": 4}) == 0.025
    assert rate("given", lr=0.01) == 0.01


def test_a_run_on_other_data_in_between_hides_no_earlier_one():
    hospitals.table(seed=1).to_csv("other.csv", index=False)
    between = TABLE | SCHEMA | {"data": "other.csv", "dp.epsilon": None}
    play("private", **TABLE | SCHEMA)
    play("a", init="private", **between)
    assert play("b", init="a", **TABLE | SCHEMA).summary["privacy"]["epsilon"] > 1.3
    play("noiseless", **between | {"data": "rows.csv"})
    play("c", init="noiseless", **between)
    with raises("privacy.start-not-private", "noiseless"):
        play("d", init="c", **TABLE | SCHEMA)
