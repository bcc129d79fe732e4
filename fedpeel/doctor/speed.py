"""The speed of federated rounds beside a plain PyTorch loop, on made-up images."""

import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from fedpeel.doctor.runs import UNMEASURED, timed_rounds
from fedpeel.models import MODELS
from fedpeel.runs.reader import Run
from fedpeel.transport.engines import Engine

_CLASSES, _MOST_PLAIN_STEPS = 10, 300


class Job(NamedTuple):
    model: str
    side: int
    batch_size: int
    on_gpu: tuple[int, int]
    """The numbers of clients and of images."""
    on_cpu: tuple[int, int]


JOBS = (
    Job("cnn", 32, 10, on_gpu=(20, 60_000), on_cpu=(4, 1600)),
    Job("resnet18", 64, 64, on_gpu=(4, 10_000), on_cpu=(2, 170)),
)


def compared(job: Job, device: str, folder: Path, engine: Engine) -> str:
    """Return a sentence that compares fedpeel's images per second with a plain loop's."""
    clients, count = job.on_cpu if device == "cpu" else job.on_gpu
    images = np.random.default_rng(0).integers(256, size=(count, job.side, job.side, 3), dtype="u1")
    labels = np.arange(count) % _CLASSES
    file, out = folder / f"{job.model}.npz", folder / job.model
    np.savez(file, x=images, y=labels)
    settings = {"data": str(file), "data.size": job.side, "partition": "iid", "clients": clients}
    settings |= {"model": job.model, "batch-size": job.batch_size, "epochs": 1, "momentum": 0}
    rounds = 3 if device == "cpu" else 6
    timing = timed_rounds(
        engine, rounds, settings | UNMEASURED | {"device": device, "out": str(out)}
    )
    # On a GPU, the second round still includes the check of the fast path, so it is left out.
    rate = timing.samples / statistics.median(timing.seconds[0 if device == "cpu" else 1 :])
    most = min(timing.samples, _MOST_PLAIN_STEPS * job.batch_size)
    inputs = torch.from_numpy(images[:most]).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    model = MODELS[job.model](_CLASSES, (3, job.side, job.side)).to(device)
    plain = _plain_rate(model, inputs, torch.from_numpy(labels[:most]), job.batch_size)
    return (
        f"{rate:,.0f} images/s, {rate / plain:.1f}× a plain loop's {plain:,.0f} "
        f"({Run(out).summary['training']['path']}; {timing.engine})"
    )


def _plain_rate(model: nn.Module, inputs: Tensor, labels: Tensor, batch_size: int) -> float:
    """Return the images per second of a loop over a DataLoader, in its second epoch."""
    loader = DataLoader(TensorDataset(inputs, labels), batch_size, shuffle=True, drop_last=True)
    optimizer, device = torch.optim.SGD(model.parameters(), 0.01), next(model.parameters()).device
    for _ in range(2):
        started = time.perf_counter()
        for batch, truth in loader:
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(batch.to(device)), truth.to(device))
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the device
    return len(loader) * batch_size / (time.perf_counter() - started)
