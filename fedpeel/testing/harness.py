"""Running tiny experiments in this process, and comparing what they leave."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pandas as pd

from fedpeel import client_app
from fedpeel.config import sources
from fedpeel.experiment import Experiment, gather
from fedpeel.report.display import Display
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest
from fedpeel.runs.reader import Run
from fedpeel.server.planning import prepare
from fedpeel.server.resume import experiment_to_resume
from fedpeel.server.run import run_rounds
from fedpeel.transport.engines import InlineGrid

TINY: sources.Flat = {
    "data": "fedpeel.testing.toys:pictures",
    "model": "fedpeel.testing.toys:network",
    "rounds": 3,
    "epochs": 1,
    "batch-size": 16,
    "lr": 0.05,
    "threads": 1,
    "device": "cpu",
    "engine": "inline",
    "analysis.studies": [],
}


def play(flat: sources.Flat, grid: InlineGrid | None = None) -> Run:
    """Run an experiment on `grid`, without the report, which would take longer."""
    return _run(Experiment.from_flat(gather(None, flat)), grid, resume=False)


def go_on(folder: Path | str, grid: InlineGrid | None = None, **settings: Any) -> Run:
    experiment = experiment_to_resume(Path(folder).resolve(), sources.flatten(settings))
    return _run(experiment, grid, resume=True)


def _run(experiment: Experiment, grid: InlineGrid | None, resume: bool) -> Run:
    display = Display(quiet=True)
    plan = prepare(InlineGrid(client_app.app), experiment, display)
    workers = grid or InlineGrid(client_app.app)
    return Run(run_rounds(plan, lambda _: nullcontext(workers), display, resume))


def committed(run: Run) -> Manifest:
    manifest = RunFolder(run.path).manifest()
    assert manifest is not None
    return manifest


def bits(run: Run) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Return the content hashes of all that lasts: server, client states and final models."""
    manifest = committed(run)
    return manifest.last.model_dump(include={"weights", "server", "clients"}), manifest.exports


def assert_same(first: Run, second: Run) -> None:
    """Assert the same bits and the same tables, apart from times and the path that ran."""
    assert bits(first) == bits(second)
    pd.testing.assert_frame_equal(
        *(run.clients.drop(columns="seconds") for run in (first, second)), check_exact=True
    )
    for name in ("layers.csv", "metrics.csv", "partition.csv", "model.safetensors"):
        files = [run.path / name for run in (first, second)]
        assert len({file.exists() and file.read_bytes() for file in files}) == 1, name
    summaries = [run.summary | {"seconds": 0, "training": None} for run in (first, second)]
    assert summaries[0] == summaries[1]
