"""`fedpeel doctor`."""

import pytest
import torch
from graphs import altered_streams
from kit import shell

from fedpeel import client_app
from fedpeel.doctor import bits, speed
from fedpeel.transport.engines import Engine

TINY_JOBS = """
from fedpeel.doctor import speed
speed.JOBS = (speed.Job("cnn", 16, 10, (4, 400), (2, 100)),)
from fedpeel.cli import main; main()
"""


@pytest.fixture
def trials(gpu, tmp_path, monkeypatch):
    if gpu != "cuda":  # the stand-in is slow on a ResNet
        monkeypatch.delitem(bits._CASES, "ResNet-18")
    with Engine(client_app.app) as engine:
        yield bits.Trials(gpu, tmp_path, engine)


def test_it_reports_the_machine_ray_and_the_speed_and_leaves_nothing(tmp_path):
    result = shell("doctor", command=("-c", TINY_JOBS))
    assert result.returncode == 0, result.stdout + result.stderr
    lines = dict(line.split(None, 1) for line in result.stdout.splitlines())
    assert torch.__version__ in lines["torch"]
    assert lines["Ray"].startswith("the same bits")
    assert "× a plain loop's" in lines["cnn"]
    assert lines["graphs"].startswith("the same" if torch.cuda.is_available() else "not tried")
    assert ("/tmp" in result.stdout, list(tmp_path.iterdir())) == (False, [])


def test_a_test_that_raises_is_named_and_the_others_still_run(call, monkeypatch):
    monkeypatch.setattr(speed, "compared", lambda *_: "timed")
    for name in ("graphs", "streams", "recovery"):
        monkeypatch.setattr(bits.Trials, name, lambda _: "passed")
    status, out, errors = call("doctor")  # Ray is out of reach
    assert (status, errors) == (1, "error: 1 test failed. [command.checks-failed]\n")
    assert ("Ray        FAILED" in out, "resnet18   timed" in out) == (True, True)


def test_sound_graphs_and_streams_pass(trials, monkeypatch):
    assert trials.graphs().startswith("the same bits")
    assert trials.streams().startswith("the same bits")
    if trials.device != "cuda":
        monkeypatch.setattr(bits.Waiting, "gradients", lambda _, step: wait_in_a_capture())
    assert trials.recovery().startswith("the same bits")


def wait_in_a_capture():
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    if any(type(mode).__name__ == "_Recorder" for mode in modes):
        raise RuntimeError("operation not permitted when stream is capturing")


def test_a_fault_is_reported_although_the_run_recovers_from_it(trials):
    faulty = altered_streams(trials.device, capture=lambda real, step: lambda: None)
    with faulty, pytest.raises(bits.MismatchError, match="another result than eager"):
        trials.graphs()
