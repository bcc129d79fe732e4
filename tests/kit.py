"""Running tiny experiments, and comparing what they leave."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
from safetensors.torch import load_file

from fedpeel import Run, client_app
from fedpeel.engines import InlineGrid
from fedpeel.experiment import Experiment, gather
from fedpeel.federation import wire
from fedpeel.federation.conducting import conduct
from fedpeel.federation.plan import prepare
from fedpeel.federation.protocol import Reply, Request
from fedpeel.federation.resuming import experiment_to_resume
from fedpeel.report.display import Display
from fedpeel.settings import sources
from fedpeel.trees import unpack

ROOT = Path(__file__).parent.parent
TOYS = Path(__file__).with_name("toys.py")
TINY = {
    "data": f"{TOYS}:pictures",
    "model": f"{TOYS}:network",
    "rounds": 3,
    "epochs": 1,
    "batch-size": 16,
    "lr": 0.05,
    "threads": 1,
    "device": "cpu",
    "engine": "inline",
    "analysis.studies": [],
}


def tiny(**settings):
    return sources.override(TINY, sources.flatten(settings))


def words(**settings):
    return [f"{key}={value}" for key, value in tiny(**settings).items()]


def play(out, grid=None, **settings):
    """A run of the tiny experiment on `grid`, without the report, which would take longer."""
    return _conduct(Experiment.from_flat(gather(None, tiny(out=str(out), **settings))), grid, False)


def go_on(folder, grid=None, **settings):
    experiment = experiment_to_resume(Path(folder).resolve(), sources.flatten(settings))
    return _conduct(experiment, grid, True)


def _conduct(experiment, grid, resume):
    display = Display(quiet=True)
    plan = prepare(InlineGrid(client_app.app), experiment, display)
    grid = grid or InlineGrid(client_app.app)
    return Run(conduct(plan, lambda _: nullcontext(grid), display, resume))


def manifest(run):
    return json.loads((run.path / "checkpoint/manifest.json").read_text())


def bits(run):
    """The content hashes of all that lasts: server, client state and final models."""
    saved = manifest(run)
    return {key: saved["last"][key] for key in ("weights", "server", "clients")}, saved["exports"]


def assert_same(first, second):
    """The same bits and the same tables, times aside."""
    assert bits(first) == bits(second)
    pd.testing.assert_frame_equal(
        *(run.clients.drop(columns="seconds") for run in (first, second)), check_exact=True
    )
    for name in ("layers.csv", "metrics.csv", "partition.csv", "model.safetensors"):
        files = [run.path / name for run in (first, second)]
        assert len({file.exists() and file.read_bytes() for file in files}) == 1, name
    summaries = [run.summary | {"seconds": 0} for run in (first, second)]
    assert summaries[0] == summaries[1]


def weights(run):
    return load_file(run.path / "model.safetensors")


def personal_model(run, client):
    folder = run.path / "checkpoint/clients"
    parts = [load_file(folder / f"{part}.safetensors") for part in manifest(run)["exports"][client]]
    return {name: tensor for part in parts for name, tensor in part.items()}


def same_tensors(first, second):
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


class Tapped(InlineGrid):
    """Keeps each training exchange as (request, what went down, what came up)."""

    def __init__(self):
        super().__init__(client_app.app)
        self.exchanges, self.replies = [], []

    def handle(self, message):
        reply = super().handle(message)
        down, up = wire.read(message, Request), wire.read(reply, Reply)
        self.replies.append(up)
        if message.metadata.message_type == wire.WORK:
            self.exchanges.append((down.header, unpack(down.payload), unpack(up.payload)))
        return reply


def start(*arguments, command=("-m", "fedpeel"), **options):
    """The command line in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, *command, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | options.pop("env", {}),
        **options,
    )


def finish(process):
    out, err = process.communicate(timeout=400)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def shell(*arguments, **options):
    return finish(start(*arguments, **options))
