"""Running tiny experiments, and comparing what they leave."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fedpeel.config import sources
from fedpeel.errors import InputError, RunError
from fedpeel.testing import harness
from fedpeel.testing.grids import Tapped
from fedpeel.testing.harness import assert_same, bits, go_on  # noqa: F401
from fedpeel.transport import flower
from fedpeel.transport.messages import Request, failed

ROOT = Path(__file__).parent.parent
TOYS = Path(__file__).with_name("toys.py")
TINY = harness.TINY | {"data": f"{TOYS}:pictures", "model": f"{TOYS}:network"}


NO_FIGURES = """
import sys, types
from fedpeel.transport import timeout
timeout.GRACE_SECONDS = 10
page = sys.modules["fedpeel.report.run_page"] = types.ModuleType("run_page")
page.write_report = lambda run, *_: (run.path / "report.html").touch()
"""
"""For a process whose report is not what is tested. Drawing takes longer than a tiny run."""
BRIEF = ("-c", f"{NO_FIGURES}from fedpeel.cli import main; main()")


class Losing(Tapped):
    def __init__(self, **lost):
        """The clients that fail at a step: `train`, `share`, `mask` or `unmask`."""
        super().__init__()
        self.lost, self.kinds = lost, []

    def handle(self, message):
        kind, request = message.metadata.message_type, flower.read(message, Request).header
        self.kinds.append(kind)
        if request.client in self.lost.get(kind.rpartition(".")[2], ()):
            return flower.reply(message, failed("crashed", "gone"))
        return super().handle(message)


@contextmanager
def raises(code, *named):
    """The block must raise one of fedpeel's errors with this code, and name these things."""
    with pytest.raises((InputError, RunError)) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    for each in named:
        assert each in str(caught.value)


def tiny(**settings):
    return sources.override(TINY, sources.flatten(settings))


def words(**settings):
    return [f"{key}={value}" for key, value in tiny(**settings).items()]


def play(out, grid=None, **settings):
    return harness.play(tiny(out=str(out), **settings), grid)


def manifest(run):
    return json.loads((run.path / "checkpoint/manifest.json").read_text())


def weights(run):
    return load_file(run.path / "model.safetensors")


def personal_model(run, client):
    folder = run.path / "checkpoint/clients"
    parts = [load_file(folder / f"{part}.safetensors") for part in manifest(run)["exports"][client]]
    return {name: tensor for part in parts for name, tensor in part.items()}


def same_tensors(first, second):
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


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
