"""A run is never lost, and never silently wrong."""

import errno
import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from kit import (
    TOYS,
    Tapped,
    assert_same,
    go_on,
    personal_model,
    play,
    raises,
    same_tensors,
    weights,
)
from toys import pictures

from fedpeel import InputError, Run, RunError
from fedpeel.client.runtime import forget_runtime
from fedpeel.report import views
from fedpeel.runs.files import locked

STATEFUL = {"strategy": "scaffold", "strategy.private": "head", "fraction": 0.67, "rounds": 2}
STATEFUL |= {"data.limit": 96}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return play(tmp_path_factory.mktemp("unbroken"), **STATEFUL)


@pytest.fixture
def copy(unbroken):
    return Path(shutil.copytree(unbroken.path, "copy"))


def writes_of(monkeypatch, action):
    """Call `action` before each system call by which a run makes a change to its folder last."""

    def intercepted(real, *arguments, **options):
        if Path("run").exists() and not str(arguments[0]).endswith(".lock"):
            action()
        return real(*arguments, **options)

    for name in ("replace", "fsync", "truncate", "unlink"):
        monkeypatch.setattr(os, name, partial(intercepted, getattr(os, name)))


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return frozenset((file, file.read_bytes()) for file in files if file.name[0] != ".")


def test_a_run_killed_between_any_two_writes_resumes_to_the_same_bits(unbroken, monkeypatch):
    """What is on disk at each such moment is all that a kill would leave."""
    moments = {}

    def photograph():
        if Path("run/experiment.toml").exists() and (state := contents("run")) not in moments:
            moments[state] = shutil.copytree("run", f"moment-{len(moments)}")

    with monkeypatch.context() as patch:
        writes_of(patch, photograph)
        play("run", **STATEFUL)
    assert len(moments) > 40
    for folder in moments.values():
        if Path(folder, "summary.json").exists():
            stopped = Run(folder)
            assert len(stopped.clients) == 2 * stopped.summary["rounds"]
        assert_same(go_on(folder), unbroken)
        assert not list(Path(folder).rglob(".draft*"))


@pytest.mark.parametrize("room", range(12, 110, 11))
def test_a_full_disk_stops_the_run_and_loses_nothing(room, unbroken, monkeypatch):
    writes = iter(range(room))

    def fill():
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        writes_of(patch, fill)
        play("run", **STATEFUL)
    assert_same(go_on("run"), unbroken)


def test_half_a_row_is_neither_read_nor_kept(copy):
    with (copy / "clients.csv").open("a") as file:
        file.write('3,"east')
    assert len(Run(copy).clients) == 4
    assert (go_on(copy, rounds=3).path / "clients.csv").read_text().count('"') == 0


def test_resuming_a_finished_run_changes_nothing(copy):
    before = contents(copy)
    go_on(copy)
    assert contents(copy) == before


def test_rounds_extends_a_finished_run_that_has_been_moved(copy):
    extended, straight = go_on(copy, rounds=4), play("straight", **STATEFUL | {"rounds": 4})
    assert views.coverage(extended).post.tolist() == [2, 3, 2, 3]  # round 2 was the last once
    assert views.coverage(straight).post.tolist() == [2, 2, 2, 3]
    for run in (extended, straight):
        rows = (run.path / "metrics.csv").read_text().splitlines(keepends=True)
        kept = (row for row in rows if not re.match("2,[a-z]*,test,post", row))
        (run.path / "metrics.csv").write_text("".join(kept))
    assert_same(extended, straight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.1}, "`lr` was 0.05 and is now 0.1.*init="),
        ({"strategy": "fedavg"}, "`strategy` was scaffold"),
        ({"data": {"limit": 100}}, "`data.limit` was 96"),
        ({"clip": 1}, "`clip` was not set"),
        ({"threads": 2}, "`threads` was 1"),
        ({"rounds": 1}, "already done 2"),
    ],
)
def test_a_setting_that_would_alter_the_result_is_refused_by_name(copy, change, message):
    before = contents(copy)
    with pytest.raises(InputError, match=message):
        go_on(copy, **change)
    assert contents(copy) == before


def test_an_edited_experiment_file_is_refused_too(copy):
    file = copy / "experiment.toml"
    file.write_text(file.read_text().replace("epochs = 1", "epochs = 2"))
    with raises("resume.settings-changed", "`epochs` was 1"):
        go_on(copy, rounds=3)


def test_changed_data_is_refused():
    samples = pictures()
    play("run", data=lambda: samples, rounds=1)
    samples[7][0][0, 0, 0] += 1
    with raises("resume.data-changed"):
        go_on("run", rounds=2)


@pytest.mark.parametrize("edited", ["mine.py", "strength.py"])
def test_changed_code_is_refused_and_the_run_has_a_copy(edited):
    Path("strength.py").write_text("SCALE = 2\n")
    Path("mine.py").write_text(
        "import fedpeel\nimport strength\n"
        "class Mine(fedpeel.Strategy):\n"
        "    def loss(self, step):\n        return strength.SCALE * step.task_loss\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        patch.delitem(sys.modules, "strength", raising=False)
        play("run", strategy="mine.py:Mine", rounds=1)
        Path(edited).write_text("raise SystemExit('the changed code must not even be imported')")
        with raises("resume.code-changed", str(edited)):
            go_on("run", rounds=2)
        shutil.copy(next(Path("run/code").rglob(edited)), edited)
        assert go_on("run", rounds=2).summary["rounds"] == 2


NOTEBOOK_CELL = """
import fedpeel
SCALE = {}
def weight():
    return SCALE
class Mine(fedpeel.Strategy):
    def loss(self, step):
        return weight() {} super().loss(step)
"""


def test_changed_code_without_a_file_is_refused_too(monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)

    def run_cell(*blanks):
        names = {"__name__": "__main__"}
        exec(NOTEBOOK_CELL.format(*blanks), names)
        return names["Mine"]

    play("run", strategy=run_cell(2, "*"), rounds=1)
    for edit in ((3, "*"), (2, "+")):
        with raises("resume.code-changed", "__main__:Mine"):
            go_on("run", rounds=2, strategy=run_cell(*edit))
    assert go_on("run", rounds=2, strategy=run_cell(2, "*")).summary["rounds"] == 2


def test_an_edit_during_the_run_never_takes_effect():
    source = (
        "import torch\ndef loss(x, y):\n    return {} * torch.nn.functional.cross_entropy(x, y)"
    )

    def edit(result, new_worker=False):
        Path("mine.py").write_text(source.format(2))
        if new_worker:
            forget_runtime()

    Path("mine.py").write_text(source.format(1))
    run = play("run", task={"loss": "mine.py:loss"}, callbacks=edit)
    assert same_tensors(weights(run), weights(play("plain")))
    Path("mine.py").write_text(source.format(1))
    with raises("run.code-changed", "mine.py"):
        play("again", task={"loss": "mine.py:loss"}, callbacks=lambda result: edit(result, True))


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_damage_to_any_file_of_the_checkpoint_is_detected(copy, damage):
    files = [file for file in (copy / "checkpoint").rglob("*") if file.is_file()]
    assert len(files) > 8
    if damage == "remove":  # a missing split is dealt again, and checked against its digest
        files.remove(copy / "checkpoint/split.safetensors")
    for file in [*files, copy / "clients.csv", copy / "layers.csv"]:
        whole = file.read_bytes()
        middle = len(whole) // 2
        flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
        file.write_bytes(flipped if damage == "flip" else whole[:middle])
        if damage == "remove":
            file.unlink()
        with raises("run.damaged", file.name):
            go_on(copy, rounds=3)
        file.write_bytes(whole)


def test_two_processes_cannot_write_one_folder(copy):
    with locked(copy), raises("run.locked"):
        go_on(copy, rounds=3)
    assert Run(copy).summary["status"] == "finished"


def test_a_folder_with_other_files_is_not_written_to():
    Path("run").mkdir()
    Path("run/thesis.tex").write_text("years of work")
    with raises("run.folder-in-use"):
        play("run")


@pytest.mark.parametrize("strategy", ["fedavg", "fedper", "local", "ditto", "fedproto"])
@pytest.mark.parametrize("finished", [True, False])
def test_init_starts_from_the_old_runs_models(strategy, finished):
    def stop(result):
        if result.round == 2 and not finished:
            raise KeyboardInterrupt

    old = play("whole", strategy=strategy, rounds=2, model="mlp")
    if not finished:
        with pytest.raises(KeyboardInterrupt):
            play("stopped", strategy=strategy, model="mlp", callbacks=stop)
    init = "whole" if finished else "stopped"
    new = play("new", strategy=strategy, init=init, lr=0, rounds=1, seed=5, model="mlp")
    for client in ("east", "west"):
        before, after = (personal_model(run, client) for run in (old, new))
        assert all(after[name].equal(before[name]) for name in before if name.endswith("weight"))


def test_init_can_change_the_method_but_not_the_architecture():
    old, grid = play("old", strategy="fedper"), Tapped()
    play("new", grid, init="old", rounds=1)
    heads = [personal_model(old, client)["head.bias"] for client in ("east", "north", "west")]
    start = grid.exchanges[0][1]["weights"]
    torch.testing.assert_close(start["head.bias"], sum(heads) / 3)
    assert same_tensors({name: start[name] for name in weights(old)}, weights(old))
    with raises("model.init-mismatch"):
        play("other", init="old", model="mlp")


def test_a_run_folder_holds_no_pickle(unbroken):
    files = [file for file in unbroken.path.rglob("*") if file.is_file()]
    assert {file.suffix for file in files} <= {".csv", ".json", ".py", ".safetensors", ".toml", ""}
    assert [file.read_text() for file in files if file.suffix == ".py"] == [TOYS.read_text()]
