import gc
import os
import sys

import pytest
import torch
from hypothesis import settings

from fedpeel import cli
from fedpeel.engines import cluster

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)

os.fsync = lambda descriptor: None  # no test can cut the power
gc.set_threshold(50_000, 20, 100)  # a full collection over torch's objects outlasts a tiny run


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["FEDPEEL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(autouse=True)
def own_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
