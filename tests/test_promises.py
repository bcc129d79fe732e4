"""What users rely on from one release to the next: the public names, and stored runs."""

import importlib
import re
import shutil
import tomllib
from pathlib import Path

import generate
import pandas as pd
import pytest
import torch
from kit import ROOT, weights

import fedpeel
from fedpeel.data import PARTITIONS
from fedpeel.experiment import Experiment
from fedpeel.server.resume import PRACTICAL
from fedpeel.settings import sources
from fedpeel.strategies import STRATEGIES
from fedpeel.training.tasks import TASKS

PROMISED = (ROOT / "tests/promised.txt").read_text("utf-8").splitlines()
EXPORTED = tomllib.loads((ROOT / "tests/exported.toml").read_text("utf-8"))


def keeps(now, promised):
    """A function may gain arguments that have defaults, at its end."""
    if not promised.endswith(")") or now == promised:
        return now == promised
    added = now.removeprefix(promised[:-1])
    return (
        added != now
        and re.fullmatch(r"(, (\*|\w+=[^,]+))+\)", ", " * promised.endswith("()") + added)
        is not None
    )


def test_no_public_name_argument_key_or_flag_has_gone():
    now = set(generate.surface())
    assert [line for line in set(PROMISED) - now if not any(keeps(at, line) for at in now)] == []
    assert now <= set(PROMISED), "Something new is public: run docs/generate.py."


@pytest.mark.parametrize("module", EXPORTED)
def test_every_exported_name_stays_at_its_path(module):
    found = importlib.import_module(module)
    assert set(EXPORTED[module].split()) <= set(found.__all__)
    assert all(hasattr(found, name) for name in found.__all__)


@pytest.mark.parametrize(
    ("now", "kept"),
    [
        ("f(a, b=1)", True),
        ("f(a, *, b=1)", True),
        ("f(a, b)", False),
        ("f(ab=1)", False),
        ("f()", False),
    ],
)
def test_a_changed_signature_is_noticed(now, kept):
    assert keeps(now, "f(a)") == kept


def test_no_new_key_is_saved_at_its_default():
    """Or no stored run could be resumed, and no stored comparison found. Mark it `Later`."""

    def keys(settings):
        return set(sources.flatten(settings.as_table())) - PRACTICAL

    saved = tomllib.loads((ROOT / "tests/fixtures/format-1/keys.toml").read_text("utf-8"))
    assert keys(Experiment()) == set(saved["experiment"].split()) - PRACTICAL
    for kind, catalogue in (("strategy", STRATEGIES), ("partition", PARTITIONS), ("task", TASKS)):
        for name, own in saved[kind].items():
            assert keys(catalogue.build(name)) == set(own.split()), name
    assert STRATEGIES.build({"name": "fedar", "pool": True}).as_table()["pool"] is True


def test_a_run_of_format_1_opens_reports_predicts_and_resumes(call):
    """The fixture is never made anew. A later format needs a migration, and one of its own."""
    shutil.copytree(ROOT / "tests/fixtures/format-1", ".", dirs_exist_ok=True)
    old = fedpeel.Run("run")
    tables = {name: getattr(old, name) for name in ("clients", "layers", "partition")}
    assert (old.summary["format"], old.summary["rounds"], len(old.clients)) == (1, 2, 4)
    assert call("report", "run")[0] == 0
    assert "scaffold" in Path("run/report.html").read_text("utf-8")
    model = fedpeel.load("run", client="north")
    assert model.predict([{"age": 20, "ward": "a"}, {"age": 80, "ward": "a"}]) == ["low", "high"]

    status, _, errors = call("resume", "run", "rounds=3", "data=rows.csv")
    assert status == 0, errors
    new = fedpeel.Run("run")
    for name, table in tables.items():
        pd.testing.assert_frame_equal(getattr(new, name).iloc[: len(table)], table)
    unbroken = fedpeel.run("run/experiment.toml", out="unbroken", quiet=True)
    torch.testing.assert_close(weights(new), weights(unbroken))  # the fixture's CPU was another
