"""A real Ray cluster of two nodes, which have neither the server's folders nor each other's."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from kit import BRIEF, assert_same, finish, play, start, words

from fedpeel import Run

SETTINGS = {"strategy": "scaffold", "strategy.private": "norm", "clients": 6, "rounds": 6}
SETTINGS |= {"fraction": 0.67, "evaluate.every": 3, "analysis.every": 3}
SETTINGS |= {
    "init": "old",
    "freeze": "fc1",
}  # weights that no node can build, and that never travel
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}


@pytest.fixture
def cluster():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    nodes = {}
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        first = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={scratch}"]
        try:
            for name, own in (("head", first), ("second", [f"--address=127.0.0.1:{port}"])):
                (home := Path(name).resolve()).mkdir()
                (home / "ray_bootstrap_config.yaml").write_text("{}")
                common = ["--block", "--num-cpus=1", "--node-ip-address=127.0.0.1"]
                nodes[name] = node = subprocess.Popen(
                    [
                        Path(sys.executable).with_name("ray"),
                        "start",
                        *common,
                        *own,
                        "--object-store-memory=100000000",
                    ],
                    cwd=home,
                    env=os.environ
                    | QUIET
                    | {
                        "HOME": str(home),
                        "FEDPEEL_CACHE": str(home / "cache"),
                        "PYTHONUNBUFFERED": "1",
                    },
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                    start_new_session=True,
                )
                assert any("Ray runtime started" in line for line in node.stdout)
            yield f"127.0.0.1:{port}", nodes
        finally:
            for node in nodes.values():
                with suppress(ProcessLookupError):
                    os.killpg(node.pid, signal.SIGKILL)


def test_two_nodes_give_one_machines_result_though_one_is_lost(cluster):
    address, nodes = cluster
    play("old", rounds=1, seed=1)
    environment = QUIET | {"RAY_ADDRESS": address, "HOME": str(Path("head").resolve())}
    process = start(
        "run",
        *words(**SETTINGS, engine="ray", workers=2, out="run"),
        env=environment,
        command=BRIEF,
    )
    assert any("round 2/6" in line for line in process.stdout), process.stderr.read()
    os.killpg(nodes["second"].pid, signal.SIGKILL)
    result = finish(process)
    assert result.returncode == 0, result.stderr
    assert all(list(Path(name).glob("cache/data/*/inputs.npy")) for name in nodes)
    assert_same(Run("run"), play("inline", **SETTINGS))
