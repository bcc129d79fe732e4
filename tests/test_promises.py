"""What users rely on from one release to the next: the public names, and stored runs."""

import shutil
from pathlib import Path

import pandas as pd
import torch
from kit import ROOT, weights

import fedpeel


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
