"""What earlier releases stored opens in this one. tests/fixtures/format-1/make.py wrote it."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from kit import ROOT, assert_same, go_on, manifest, personal_model, play, raises, weights
from safetensors.torch import load_file

import fedpeel
from fedpeel import data
from fedpeel.config import fingerprints, sources
from fedpeel.experiment import Experiment, gather
from fedpeel.report.run_page import write_report
from fedpeel.runs import manifest as manifests
from fedpeel.runs import migrate
from fedpeel.runs.folder import RunFolder
from fedpeel.strategies import STRATEGIES
from fedpeel.tasks import TASKS
from fedpeel.testing import harness

FIXTURES = ROOT / "tests/fixtures/format-1"
COMMITS = "3759748", "5553aef"
RUNS = [
    (commit, file.parent.name)
    for commit in COMMITS
    for file in sorted((FIXTURES / commit).glob("*/summary.json"))
]
REPEATABLE = [run for run in RUNS if run[1] not in ("misread", "private")]


def unpack(commit):
    """Copy the commit's fixtures here, as if it had written them here."""
    shutil.copytree(FIXTURES / commit, ".", dirs_exist_ok=True)
    for file in [*Path().glob("*/experiment.toml"), *Path().glob("*/checkpoint/manifest.json")]:
        text = file.read_text().replace(f"/tmp/fixture/{commit}", str(Path.cwd()))
        if file.suffix == ".json":
            content = {key: each for key, each in json.loads(text).items() if key != "sha256"}
            text = json.dumps(content | {"sha256": manifests._checksum(content)})
        file.write_text(text)


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock")
    return {file: file.read_bytes() for file in files}


@pytest.mark.parametrize(("commit", "name"), RUNS)
def test_a_stored_run_opens_and_predicts_without_being_changed(commit, name):
    unpack(commit)
    before, run = contents(name), fedpeel.Run(name)
    assert (run.summary["format"], len(run.clients), run.settings["join"]) == (1, 3, False)
    client = run.clients.client[0]
    if "images" in run.settings["data"]["name"]:
        samples = list(np.load("images.npz")["x"][:2])
    else:
        samples = [{"age": age, "visits": 1, "fold": "train"} for age in (20, 60)]
    predicted = fedpeel.load(name, client=client).predict(samples)
    assert len(predicted) == 2
    assert set(predicted) <= {"0", "1"}
    assert contents(name) == before


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.usefixtures("undrawn")
def test_a_stored_run_gets_its_report(commit):
    unpack(commit)
    write_report(fedpeel.Run("images"))
    assert "fedbn" in Path("images/report.html").read_text("utf-8")


@pytest.mark.parametrize(("commit", "name"), REPEATABLE)
def test_a_stored_run_resumes_to_the_weights_that_its_commit_gave(commit, name):
    unpack(commit)
    old = fedpeel.Run(name).clients
    run = go_on(name, rounds=2)
    assert (run.summary["format"], manifest(run)["format"]) == (2, 2)
    pd.testing.assert_frame_equal(run.clients.iloc[: len(old)], old)
    # The fixtures' processor may have been another.
    torch.testing.assert_close(weights(run), load_file(f"unbroken/{name}.safetensors"))
    assert go_on(name, rounds=3).summary["rounds"] == 3


def test_a_stored_private_run_keeps_its_spent_budget():
    unpack("5553aef")
    assert fedpeel.Run("private").summary["privacy"]["epsilon"] == pytest.approx(8, abs=0.01)
    with raises("privacy.budget-spent", "dp.epsilon=8"):
        go_on("private", rounds=2)


@pytest.mark.parametrize("commit", COMMITS)
def test_a_run_on_misread_data_is_refused_untouched_and_can_start_another(commit):
    unpack(commit)
    before = contents("misread")
    with raises("resume.data-changed", f"init={Path.cwd() / 'misread'}"):
        go_on("misread", rounds=2)
    assert contents("misread") == before
    kept = {"data.features": ["age", "visits", "fold"], "init": "misread", "out": "new"}
    assert harness.play(gather(Path("misread/experiment.toml"), kept)).summary["rounds"] == 1


def test_an_experiment_file_loses_data_reading_with_a_warning(capsys):
    Path("old.toml").write_text("rounds = 2\n[data]\nname = 'demo'\nreading = 1\n")
    assert gather(Path("old.toml"), {}) == {"rounds": 2, "data": "demo"}
    assert "`data.reading` is ignored" in capsys.readouterr().err


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.usefixtures("undrawn")
def test_a_stored_comparison_is_found_and_nothing_is_run_again(commit, monkeypatch):
    unpack(commit)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "own", raising=False)
    real = fingerprints.of_files  # the path of own.py is a part of the folders' names
    as_then = {f"/tmp/fixture/{commit}/own.py": real(["own:samples"]).popitem()[1]}
    monkeypatch.setattr(fingerprints, "of_files", lambda _: as_then)
    (folder,) = Path("runs").resolve().iterdir()
    stored = sorted(file.parent for file in folder.glob("*/summary.json"))
    settings = {"data": "own:samples", "model": {"name": "mlp", "widths": [4, 4]}, "clients": 3}
    settings |= {"partition": "iid", "epochs": 1, "batch_size": 4, "lr": 0.05, "rounds": 1}
    settings |= {"engine": "inline", "threads": 1, "strategy": ["fedavg", "local"]}
    settings |= {"analysis": {"studies": ["attribution"], "clients": 1}}
    found = fedpeel.compare(**settings, run_reports=False, quiet=True)
    assert sorted(run.path for run in found.runs) == stored
    assert {run.summary["format"] for run in found.runs} == {1}


def test_the_first_releases_run_with_private_state_reports_predicts_and_resumes(call, undrawn):
    shutil.copytree(FIXTURES / "run", "run")
    shutil.copy(FIXTURES / "rows.csv", ".")
    old = fedpeel.Run("run")
    tables = {name: getattr(old, name) for name in ("clients", "layers", "partition")}
    model = fedpeel.load("run", client="north")
    assert model.predict([{"age": 20, "ward": "a"}, {"age": 80, "ward": "a"}]) == ["low", "high"]

    status, _, errors = call("resume", "run", "rounds=3", "data=rows.csv")
    assert status == 0, errors
    new = fedpeel.Run("run")
    for name, table in tables.items():
        pd.testing.assert_frame_equal(getattr(new, name).iloc[: len(table)], table)
    unbroken = harness.play(gather(Path("run/experiment.toml"), {"out": "unbroken"}))
    torch.testing.assert_close(weights(new), weights(unbroken))


def test_the_migration_writes_out_every_key_that_is_saved_today():
    """If this fails, a key is new: give the migration the value that keeps old runs' bits."""
    saved = json.loads((FIXTURES / "keys.json").read_text())
    chosen = [("strategy", name) for name in STRATEGIES.entries if name in saved["strategy"]]
    chosen += [("task", name) for name in TASKS.entries if name in saved["task"]]
    chosen += [("partition", name) for name in saved["partition"]]
    for key, name in chosen:
        stored = saved["experiment"] | {key: saved[key][name]}
        stored["metric"] = TASKS.build(stored["task"]).metric_names[0]
        migrated = migrate.run_settings(stored)
        today = Experiment.from_table(migrated).as_table()
        assert sources.flatten(today) == sources.flatten(migrated), name
        assert migrate.run_settings(migrated) == migrated


def test_a_run_resumes_with_its_stored_split_although_samples_are_now_dealt_otherwise(monkeypatch):
    settings = {"partition": "iid", "clients": 2, "data.limit": 48, "analysis.every": 0}
    unbroken, stopped = play("unbroken", rounds=2, **settings), play("run", rounds=1, **settings)
    monkeypatch.delattr(data, "deal")
    assert_same(go_on(stopped.path, rounds=2), unbroken)


def test_a_changed_split_file_is_refused():
    run = play("run", rounds=1, **{"data.limit": 48, "analysis.every": 0})
    file = RunFolder(run.path).split_file
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with raises("run.damaged", "split.safetensors"):
        go_on(run.path, rounds=2)


def test_a_run_of_the_former_auto_opens_and_resumes_as_personal():
    unpack("5553aef-auto")
    assert fedpeel.Run("auto").settings["strategy"]["name"] == "personal"
    assert fedpeel.load("auto", client="client-0").predict([{"age": 20, "visits": 1}]) == ["0"]
    go_on("auto", rounds=3)
    expected = load_file("unbroken.safetensors")
    torch.testing.assert_close(personal_model(fedpeel.Run("auto"), "client-0"), expected)
