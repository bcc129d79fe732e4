"""What a machine offers, and how much of it a run should take."""

import ctypes
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fedpeel.analysis.kinds import kind
from fedpeel.errors import InputError, describe
from fedpeel.models.lowrank import LowRank
from fedpeel.training import gpus

ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
"""glibc's settings for keeping freed memory. Without them every batch causes new page faults."""
_CPU_INFO = Path("/proc/cpuinfo")
_WORKER_BYTES = 700e6  # Python with torch loaded
MAX_STREAMS = 8  # more streams are no faster
_MAX_THREADS = 8  # a client's batches are too small to use more
_SMALL_STEP_BYTES = 2**19
_LANES = 16  # the floats in an AVX-512 register
_MANY_FILTER_WEIGHTS = 2**23


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int
    """The free memory in bytes."""
    gpus: int = 0


def this_machine(device: str = "cpu") -> Machine:
    """Return this machine's cores, free memory and GPUs.

    GPUs are counted only if `device` is CUDA, because asking an old driver fails.
    """
    import joblib
    import psutil

    memory = psutil.virtual_memory().available
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    count = torch.cuda.device_count() if device.startswith("cuda") else 0
    return Machine(joblib.cpu_count(), memory, count)


def allotted_cores() -> int | None:
    """Return the number of cores that a runtime such as Flower's gave this process, if any."""
    allotted = os.environ.get("OMP_NUM_THREADS", "")
    return int(allotted) if allotted.isdigit() and int(allotted) else None


def remote_address() -> str | None:
    """Return the address of the Ray cluster that a run is to join, if there is one."""
    address = os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def choose_device(requested: str | None) -> str:
    """Return the requested device, or the best one at hand, after checking that it works."""
    name = requested or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        (torch.zeros(1, device=name) + 1).cpu()
    except Exception as error:
        cause = gpus.why_unusable() if name.startswith("cuda") else ""
        raise InputError(
            f"device={name} cannot be used here ({describe(error)[:120]}). "
            + (cause or "Use device=cpu."),
            code="device.unusable",
        ) from None
    return name


def choose_workers(
    machine: Machine, clients: int, client_bytes: int, threads: int | None, on_gpu: bool
) -> int:
    """Return the most workers that the cores, memory, GPUs and a round's clients can keep busy."""
    limits = [
        clients,
        machine.cores // (threads or 1),
        0.8 * machine.memory / (_WORKER_BYTES + client_bytes),
    ]
    if on_gpu:
        limits.append(machine.gpus)  # processes on one GPU would only take turns
    return max(1, math.floor(min(limits)))


def streams_that_fit(taken: int, free: int) -> int:
    """Return how many clients a GPU can train at once, if the first took `taken` bytes."""
    return 1 + math.floor(0.8 * free / max(1, taken))


def choose_threads(machine: Machine, workers: int, step_bytes: float = math.inf) -> int:
    """Return the number of threads for each worker. A small step gains nothing from several."""
    most = 1 if step_bytes < _SMALL_STEP_BYTES else _MAX_THREADS
    return max(1, min(most, machine.cores // workers))


@cache
def processor() -> tuple[str, str]:
    """Return the processor's maker (known only on Linux) and the widest instructions torch uses."""
    maker = None
    with suppress(OSError), _CPU_INFO.open() as description:
        maker = re.search("AMD|Intel", description.read(200))
    return maker[0] if maker else "", torch.backends.cpu.get_cpu_capability()


def suits_channels_last(device: torch.device, filter_weights: Callable[[], int]) -> bool:
    """Return whether convolutions should use the channels-last layout.

    That layout is faster except in one measured case: as many filters as a ResNet has, on an Intel
    processor with AVX-512. Timing both layouts instead would make a run's bits vary.
    """
    if device.type != "cpu" or processor() != ("Intel", "AVX512"):
        return True
    return filter_weights() < _MANY_FILTER_WEIGHTS


def breaks_in_channels_last(device: torch.device, model: torch.nn.Module) -> bool:
    """Return whether the model has a layer that torch cannot train in that layout.

    On a CPU, a strided 1×1 convolution with fewer input channels than a vector register holds
    writes beyond its buffer. That ends the process, so it cannot be found by trying.
    """
    layers: list[Any] = [
        layer
        for layer in model.modules()
        if isinstance(layer, torch.nn.Conv2d | LowRank) and kind(layer) is not torch.nn.Linear
    ]
    strided = [layer for layer in layers if layer.kernel_size == (1, 1) and layer.stride != (1, 1)]
    return device.type == "cpu" and any(at.in_channels // at.groups < _LANES for at in strided)


def keep_freed_memory() -> None:
    """Apply `ALLOCATOR` to this process. That cannot be undone, so never call this in a user's."""
    with suppress(OSError, AttributeError):
        for option, name in ((-3, "MALLOC_MMAP_THRESHOLD_"), (-1, "MALLOC_TRIM_THRESHOLD_")):
            ctypes.CDLL("libc.so.6").mallopt(option, int(os.environ.get(name, ALLOCATOR[name])))


def caveats(device: str, in_bf16: list[str], count: int, workers: int, hosted: bool) -> list[str]:
    """Return warnings about unused GPUs, of which there are `count`, and the keys set to bf16."""
    notes = []
    if device == "cuda":
        used = min(count, workers)
    elif device.startswith("cuda"):
        used = 1
    else:
        used = 0
    if used < count:
        cure = "Leave out `device`, and use engine=ray with a worker for each."
        if hosted:
            cure = 'Flower grants none without --federation-config "client-resources-num-gpus=1".'
        notes.append(f"This run leaves {count - used} of {count} GPUs unused. {cure}")
    if in_bf16 and not has_bf16(device):
        cure = " ".join(f"{key}=fp32" for key in in_bf16)
        notes.append(f"This {device} only emulates bf16, which is far slower: use {cure}.")
    return notes


def has_bf16(device: str) -> bool:
    """Return whether the device computes bfloat16 in hardware."""
    if device.startswith("cuda"):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    with suppress(OSError):
        return bool(re.search(r"\b(avx512_|amx_)?bf16\b", _CPU_INFO.read_text()))
    return True  # only Linux lists the processor's features
