from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import assert_same, go_on, play, raises
from safetensors.torch import load
from torch import nn

from fedpeel import client_app
from fedpeel.analysis.layers import layer_statistics
from fedpeel.models import MODELS
from fedpeel.testing.grids import Reordering
from fedpeel.training import hardware
from fedpeel.training.optimizers import SGD
from fedpeel.trees import pack, unpack


@pytest.mark.parametrize(("momentum", "decay"), [(0, 0), (0.9, 0.01)])
def test_sgd_gives_torchs_bits(momentum, decay):
    ours, theirs = (nn.Parameter(torch.arange(5.0)) for _ in range(2))
    optimizers = (
        SGD({0.1: [ours]}, momentum, decay),
        torch.optim.SGD([theirs], 0.1, momentum, 0, decay),
    )
    for _ in range(3):
        for parameter, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            parameter.sin().sum().backward()
            optimizer.step()
    assert ours.equal(theirs)


@pytest.mark.parametrize(
    ("device", "workers", "hosted", "said"),
    [
        ("cuda", 1, False, "1 of 2 GPUs unused"),
        ("cuda:0", 4, False, "1 of 2 GPUs unused"),
        ("cpu", 2, True, "client-resources-num-gpus"),
    ],
)
def test_an_unused_gpu_is_reported(device, workers, hosted, said):
    (note,) = hardware.caveats(device, [], 2, workers, hosted)
    assert said in note


def test_gpus_that_are_all_used_get_no_note():
    assert hardware.caveats("cuda", [], 2, 4, False) == []


def test_a_device_that_does_not_work_is_refused():
    with raises("device.unusable", "device=abacus"):
        hardware.choose_device("abacus")


@pytest.mark.parametrize(("flags", "notes"), [("avx2 avx512f", 1), ("avx512f avx512_bf16", 0)])
def test_emulated_bf16_is_reported(flags, notes, monkeypatch):
    Path("cpuinfo").write_text(f"flags : {flags}")
    monkeypatch.setattr(hardware, "_CPU_INFO", Path("cpuinfo"))
    found = hardware.caveats("cpu", ["model.dtype"], 0, 1, False)
    assert [note.endswith("use model.dtype=fp32.") for note in found] == [True] * notes


@pytest.mark.parametrize(
    ("processor", "model", "expected"),
    [
        (("Intel", "AVX512"), "resnet18", False),
        (("Intel", "AVX512"), "small-convnet", True),
        (("AMD", "AVX512"), "resnet18", True),
    ],
)
def test_the_layout_follows_processor_and_model(processor, model, expected, monkeypatch):
    monkeypatch.setattr(hardware, "processor", lambda: processor)
    with torch.device("meta"):
        network = MODELS[model](4, (3, 8, 8))
    filters = sum(each.numel() for each in network.parameters() if each.ndim == 4)
    assert hardware.suits_channels_last(torch.device("cpu"), lambda: filters) == expected


@pytest.mark.parametrize(("many", "expected"), [(1000, False), (10_000, True)])
def test_a_run_takes_the_layout_for_its_filters_and_a_resume_keeps_it(many, expected, monkeypatch):
    """The toy network's filters have 2,550 weights."""
    monkeypatch.setattr(hardware, "processor", lambda: ("Intel", "AVX512"))
    monkeypatch.setattr(hardware, "_MANY_FILTER_WEIGHTS", many)
    brief = {"data.limit": 16, "partition": "iid", "clients": 1, "analysis.every": 0}
    assert play("run", rounds=1, **brief).settings["channels-last"] == expected
    monkeypatch.setattr(hardware, "suits_channels_last", lambda *_: not expected)
    assert go_on("run", rounds=2).settings["channels-last"] == expected


@pytest.mark.parametrize(("step_bytes", "threads"), [(1e5, 1), (1e7, 4)])
def test_a_small_step_takes_one_thread(step_bytes, threads):
    assert hardware.choose_threads(hardware.Machine(4, 1e10), 1, step_bytes) == threads


@pytest.mark.parametrize(
    ("model", "task"), [("mobilenet-v2", "supervised"), ("small-convnet", "simclr")]
)
def test_a_worker_that_remembers_a_steps_flops_gives_a_new_workers_bits(model, task):
    """At this size, MobileNet's gradients have other last bits in a step that is watched."""
    settings = {"model": model, "task": task, "rounds": 1, "data.limit": 48, "analysis.every": 0}
    assert_same(play("new", Reordering(client_app.app), **settings), play("used", **settings))


def test_one_models_subspaces_are_computed_once_for_all_clients(monkeypatch):
    model, memory, sizes, eigh = nn.Sequential(nn.Linear(9, 7)), {}, [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda gram: sizes.append(len(gram)) or eigh(gram))
    clients = [({"0": torch.randn(12, 9)}, torch.arange(12) % classes) for classes in (2, 3)]
    remembered = [layer_statistics(model, *client, memory) for client in clients]
    assert sizes.count(7) == 1
    assert remembered == [layer_statistics(model, *client) for client in clients]
    nn.init.normal_(model[0].weight)
    assert layer_statistics(model, *clients[0], memory) == layer_statistics(model, *clients[0])


@given(
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(
        [torch.bool, torch.uint8, torch.int64, torch.half, torch.bfloat16, torch.double]
    ),
)
def test_unpacking_gives_what_safetensors_reads(shape, dtype):
    data = pack({"a": (9 * torch.rand(shape)).to(dtype), "b": torch.ones(3, dtype=torch.uint8)})
    torch.testing.assert_close(unpack(data), load(data), rtol=0, atol=0)


def test_a_run_on_the_cpu_does_not_touch_cuda(monkeypatch):
    def old_driver(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    for name in ("device_count", "get_device_properties", "current_device", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, old_driver)
    assert play("run", device="cpu", rounds=1).summary["status"] == "finished"


def thin_shortcut():
    return nn.Sequential(
        nn.Conv2d(3, 5, 3, padding=1), nn.Conv2d(5, 32, 1, 2), nn.Flatten(), nn.Linear(512, 4)
    )


def wide_shortcut():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 32, 1, 2), nn.Flatten(), nn.Linear(512, 4)
    )


@pytest.mark.parametrize("strategy", ["fedavg", {"name": "fedara", "ratios": [0.5]}])
def test_a_thin_strided_1x1_convolution_avoids_the_layout_that_corrupts_memory(strategy):
    assert play("run", model=thin_shortcut, strategy=strategy).settings["channels-last"] is False


def test_fedaras_thin_factors_of_such_a_convolution_train_in_that_layout():
    strategy = {"name": "fedara", "ratios": [0.15]}
    run = play("run", model=wide_shortcut, strategy=strategy, **{"channels-last": True})
    assert run.summary["status"] == "finished"


def test_a_layer_of_your_own_that_stands_for_a_convolution_needs_no_stride():
    own = nn.Module()
    own.stands_for = nn.Conv2d
    assert not hardware.breaks_in_channels_last(torch.device("cpu"), nn.Sequential(own))
