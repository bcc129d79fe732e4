"""What can go wrong on a GPU. Each test runs on a stand-in, and on a real one if there is one."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from graphs import altered_streams
from kit import ROOT, bits, play, tiny
from torch import nn

from fedpeel import Strategy
from fedpeel.client import runtime
from fedpeel.doctor.bits import Waiting
from fedpeel.testing import harness
from fedpeel.training import gpus, hardware, optimizers, streams

BRIEF = {"rounds": 2, "batch-size": 8, "evaluate.every": 2, "analysis.every": 0}
SMALLEST = BRIEF | {"model": "mlp", "data.limit": 48, "rounds": 1}
EAGER = {"graphs": False, "streams": 1}


@pytest.mark.parametrize("strategy", ["fedavg", {"name": "l-dawa", "rule.warm-up": 0}, "ditto"])
def test_a_backbone_that_a_function_returns_every_time_is_copied(strategy, gpu):
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU())
    before = copy.deepcopy(backbone)
    settings = BRIEF | {"strategy": strategy, "device": gpu}
    shared = play("shared", model=lambda: nn.Sequential(backbone, nn.Linear(16, 4)), **settings)
    own = play(
        "own", model=lambda: nn.Sequential(copy.deepcopy(before), nn.Linear(16, 4)), **settings
    )
    assert (bits(shared), shared.summary["notes"]) == (bits(own), [])
    assert backbone[1].weight.equal(before[1].weight)


class Decays(Strategy):
    """Its `c` is zero in round 1, so that round's result cannot show the fault."""

    place: str = "state"

    def train(self, client):
        self.holder(client)["c"] = torch.full(
            (), client.round - 1.0, device=client.data.labels.device
        )
        update = super().train(client)
        del self.holder(client)["c"]
        return update

    def holder(self, client):
        return client.state if self.place == "state" else vars(client.model)

    def gradients(self, step):
        holder = self.holder(step.client)
        holder["c"] = 0.9 * holder["c"]
        step.model.head.bias.grad += holder["c"]


@pytest.mark.parametrize("place", ["state", "attribute"])
def test_a_step_that_rebinds_a_tensor_runs_eagerly_from_round_1_on(place, gpu):
    settings = BRIEF | {"strategy": Decays(place=place), "device": gpu}
    (note,) = play("first", **settings | {"rounds": 1}).summary["notes"]
    assert "replaces a tensor" in note
    assert bits(play("run", **settings)) == bits(play("eager", **settings | EAGER))


class Probe(Strategy):
    def train(self, client):
        strict = not torch.is_deterministic_algorithms_warn_only_enabled()
        flags = strict, torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
        Path("flags").write_text(repr(flags))
        return super().train(client)


@pytest.mark.parametrize(("settings", "tf32"), [({}, False), ({"precision": "tf32"}, True)])
def test_kernels_are_strictly_deterministic_and_use_tf32_only_if_asked(settings, tf32, apart):
    play("run", strategy=Probe, device=apart, **SMALLEST | settings)
    assert Path("flags").read_text() == repr((True, tf32, tf32))
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == (True, False)


def test_tf32_is_off_even_if_a_users_file_has_turned_it_on_with_torchs_newer_flags():
    script = """
import torch
from fedpeel.training.determinism import tf32
backends = torch.backends
if hasattr(backends.cudnn, "conv"):
    backends.fp32_precision = backends.cuda.matmul.fp32_precision = "tf32"
    with tf32(False):
        assert backends.cudnn.conv.fp32_precision == backends.cuda.matmul.fp32_precision == "ieee"
    assert backends.cudnn.conv.fp32_precision == backends.cuda.matmul.fp32_precision == "tf32"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_a_convolution_has_the_precision_of_float32():
    class Exact(Strategy):
        def train(self, client):
            x, w = torch.randn(8, 64, 16, 16), torch.randn(64, 64, 3, 3)
            gap = torch.conv2d(x.cuda(), w.cuda()).cpu() - torch.conv2d(x.double(), w.double())
            assert gap.abs().max() < 1e-3  # TF32 gives 0.03
            return super().train(client)

    assert set(play("run", strategy=Exact, device="cuda", **SMALLEST).clients.status) == {"ok"}


@pytest.mark.gpu
def test_attention_repeats_its_bits():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(1, 64), nn.Linear(64, 4)
            self.block = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)

        def forward(self, images):
            return self.head(self.block(self.embed(images.flatten(1)[..., None])).mean(1))

    run = play("run", model=Attending, device="cuda", **BRIEF)
    assert (run.summary["training"]["check"], run.summary["notes"]) == ("same bits", [])


class Flattens(Strategy):
    def gradients(self, step):
        for each in step.model.parameters():
            each.grad = each.grad.flatten().clone().view_as(each)


def test_a_gradient_in_another_layout_reaches_a_fused_kernel_in_the_parameters(gpu, monkeypatch):
    def sgd(parameters, gradients, *rest, real=optimizers.sgd, **options):
        assert [each.stride() for each in parameters] == [each.stride() for each in gradients]
        return real(parameters, gradients, *rest, **options)

    monkeypatch.setattr(optimizers, "sgd", sgd)
    settings = BRIEF | {"device": gpu, "channels-last": True}
    assert bits(play("run", strategy=Flattens, **settings)) == bits(play("plain", **settings))


def test_one_gpu_trains_inline(gpu, monkeypatch):
    real = hardware.choose_workers
    one = hardware.Machine(cores=16, memory=10**12, gpus=1)
    monkeypatch.setattr(hardware, "choose_workers", lambda _, *rest: real(one, *rest[:3], True))
    settings = {key: value for key, value in tiny(**SMALLEST).items() if key != "engine"}
    run = harness.play(settings | {"device": gpu, "out": "run"})
    assert (run.settings["engine"], run.settings["workers"]) == ("inline", 1)
    assert play("ray", device=gpu, engine="ray", **SMALLEST).settings["engine"] == "ray"


@pytest.fixture
def smi(monkeypatch, tmp_path):
    """Makes `nvidia-smi` run a script, on a machine where torch finds no GPU."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def write(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return write


@pytest.mark.parametrize(
    ("script", "build", "error", "cause"),
    [
        ("echo Tesla T4, 470.82", None, "", "built without CUDA, so it cannot use the Tesla T4"),
        ("echo Tesla T4, 470.82", "13.0", "Your driver is too old", "driver 470.82 is too old"),
        ("echo Tesla T4, 580.1", "13.0", "CUDA unknown error", "CUDA unknown error"),
        ("echo Driver/library version mismatch; exit 18", "13.0", "", "version mismatch"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_named_with_the_cause(
    script, build, error, cause, smi, monkeypatch
):
    smi(script)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError(error)))
    (note,) = play("run", device="auto", **SMALLEST).summary["notes"]
    assert (note.startswith("This run trains on the CPU"), cause in note) == (True, True)
    assert play("chosen", device="cpu", **SMALLEST).summary["notes"] == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.why_unusable() == ""


@pytest.mark.gpu
def test_the_driver_names_the_gpu_that_torch_uses():
    assert (torch.cuda.get_device_name() in gpus.driver().gpus, gpus.why_unusable()) == (True, "")


@pytest.mark.parametrize(("free", "count"), [(100, 6), (26, 3), (5, 1)])
def test_streams_follow_the_free_memory_and_what_the_first_client_took(free, count, gpu):
    readings = iter([free + 10, free])
    with altered_streams(gpu, free_memory=lambda _: next(readings) * 2**30):
        run = play("run", device=gpu, clients=6, **BRIEF)
    assert run.summary["training"]["streams"] == count


@pytest.mark.parametrize("room", [2, 0])
def test_out_of_memory_halves_the_streams_and_then_drops_the_graphs(room, gpu):
    class Hungry(Strategy):
        def train(self, client):
            (worker,) = runtime._current.values()
            if len(worker.slots.all) > room and worker.fast_path.policy.enabled:
                if gpu == "cuda":
                    torch.empty(2**46, device=gpu)
                raise torch.OutOfMemoryError
            return super().train(client)

    settings = BRIEF | {"device": gpu, "clients": 8, "batch-size": 4}
    run = play("run", strategy=Hungry, **settings)
    assert bits(run) == bits(play("eager", **settings | EAGER))
    found = run.summary["training"]
    assert (found["path"], "memory" in found["reason"]) == (
        ("graphs and streams", False) if room else ("eager", True)
    )


@pytest.mark.parametrize("already_ended", [False, True])
def test_a_failed_capture_ends_the_allocation_to_its_pool(already_ended, monkeypatch):
    graph = Mock(capture_end=Mock(side_effect=RuntimeError("capture invalidated")))
    end = Mock(side_effect=RuntimeError("not recording") if already_ended else None)
    cuda = Mock(default_generators=[Mock()], CUDAGraph=lambda: graph)
    cuda.graph_pool_handle.return_value, cuda.Stream().device.index = (0, 7), 0
    monkeypatch.setattr(streams, "torch", Mock(cuda=cuda, _C=Mock(_cuda_endAllocateToPool=end)))
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with pytest.raises(RuntimeError, match="capture invalidated"):
        streams.CudaStream(torch.device("cuda:0")).capture(lambda: None)
    end.assert_called_once_with(0, (0, 7))


@pytest.mark.gpu
def test_a_gpu_works_on_after_a_failed_capture():
    run = play("run", strategy=Waiting, device="cuda", **BRIEF)
    assert "cannot be captured" in run.summary["training"]["reason"]
    torch.cuda.empty_cache()
    after = play("after", device="cuda", **BRIEF)
    assert (bits(after), after.summary["training"]["check"]) == (bits(run), "same bits")


def image_environment():
    lines = re.findall(r"^ENV (.*)", (ROOT / "Dockerfile").read_text(), re.M)
    return dict(word.split("=") for line in lines for word in line.split())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_images_torch_needs_no_c_compiler(device):
    own = {"TORCH_DISABLE_NATIVE_JIT": image_environment()["TORCH_DISABLE_NATIVE_JIT"]}
    script = f"""
import importlib.util, torch
if importlib.util.find_spec("torch._native"):
    from torch._native.common_utils import check_native_jit_disabled
    assert check_native_jit_disabled()
torch.bmm(torch.ones(8, 64, 1, device="{device}"), torch.ones(8, 1, 64, device="{device}")).cpu()
"""
    bare = {"PATH": "", "CC": "none", "TRITON_CACHE_DIR": str(Path.cwd())}
    subprocess.run([sys.executable, "-c", script], env=os.environ | own | bare, check=True)
