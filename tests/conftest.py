import gc
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

from fedpeel import cli
from fedpeel.engines import cluster
from fedpeel.training import hardware

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# With more tests at work than there are cores, a thread that spins while it waits holds up others.
torch.set_num_threads(1)
threadpool_limits(1, "blas")
os.environ |= hardware.ALLOCATOR | {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
hardware.keep_freed_memory()

QUICK = Path(__file__).with_name("quick")
runpy.run_path(QUICK / "sitecustomize.py")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(QUICK), os.environ.get("PYTHONPATH")]))


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no worker is left waiting for it."""
    items.sort(key=lambda item: item.path.name != "test_compose.py")
    gc.freeze()  # Flower collects after each array that it converts


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["FEDPEEL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(autouse=True)
def own_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def undrawn():
    """Figures are built but not rendered, which takes longer than a tiny run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
        yield patch


@pytest.fixture
def call(monkeypatch, capsys):
    """The command line in this process, with Ray out of reach."""
    monkeypatch.delattr(cluster, "connected")
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(cli.signal, "setitimer", lambda *_: (0, 0))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedpeel", *map(str, arguments)])
        status = 0
        try:
            cli.main()
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call
