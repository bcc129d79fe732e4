"""Rounds on a GPU beside a plain loop, and replayed against eager weights for every strategy.

It needs no Ray and no network. Without data it makes up images, as many as the real sets have.
"""

import statistics
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from runpy import run_path
from unittest.mock import patch

import numpy as np
import torch
from timing import UNMEASURED, timed_rounds
from torch.nn import functional
from torch.utils.data import DataLoader

import fedpeel
from fedpeel.settings import sources
from fedpeel.strategies import STRATEGIES
from fedpeel.testing import harness
from fedpeel.trained import SavedRun
from fedpeel.training import optimizers
from fedpeel.training.streams import STREAMS

_WITHOUT_DOWNLOADS = {
    "fedar": {"encoder": "random", "size": 32},
    "fedtsp": {"encoder": "random"},
}


class Waiting(fedpeel.Strategy):
    """CUDA refuses to capture this, and no trace shows why."""

    def gradients(self, step):
        torch.get_device_module(step.output.device).synchronize()


def gpu(options, scratch):
    if not (options.stand_in or torch.cuda.is_available()):
        sys.exit("There is no GPU here. --stand-in tries this script on the CPU.")
    device, started = "cpu" if options.stand_in else "cuda", time.perf_counter()
    name = (
        "A stand-in, whose times mean nothing" if options.stand_in else torch.cuda.get_device_name()
    )
    print(f"{name}, torch {torch.__version__}")
    with ExitStack() as stand_ins:
        if options.stand_in:
            graphs = run_path(str(Path(__file__).parents[2] / "tests/graphs.py"))
            stand_ins.enter_context(graphs["stand_in_graphs"]())
            stand_ins.enter_context(patch.object(optimizers, "can_fuse", lambda _: True))
        differing = _replayed_against_eager(device, scratch)
        _speeds(options, device, scratch)
        # Last, since it could leave CUDA unusable.
        eager, recovered = _both_ways({"strategy": Waiting}, device, scratch / "waiting")
        differing += ["a capture that fails"] * (not _same(eager, recovered))
        print("a capture that fails:", *recovered.summary["notes"])
    print(f"{time.perf_counter() - started:.0f} s in all")
    if differing:
        sys.exit(f"Not replayed, or not to the eager loop's bits: {', '.join(differing)}")


def _speeds(options, device, scratch):
    small, cifar = options.stand_in, options.data != "demo"
    cnn = {"model": "cnn", "batch_size": 10, "clients": 20, "partition": "dirichlet"}
    cnn["data"] = options.data if cifar else _made_up(scratch, 32, 800 if small else 60_000)
    resnet = {"model": "resnet18", "batch_size": 4 if small else 64, "clients": 4}
    photos = options.photos or _made_up(scratch, 64, 44 if small else 2533)
    resnet["data"] = {"name": photos, "size": 64}
    for job, all_epochs in ((cnn, [1]), (resnet, [1, 5])):
        plain = None
        for epochs in all_epochs:
            for label, own in (("as by default", {}), ("streams=1", {"streams": 1})):
                out = scratch / f"{job['model']}-{epochs}-{len(own)}"
                settings = job | own | UNMEASURED | {"epochs": epochs, "momentum": 0, "out": out}
                timing = timed_rounds(2 if small else 6, **settings, engine="inline", device=device)
                rate = epochs * timing.samples / statistics.median(timing.seconds)
                if plain is None:
                    plain = _plain_loop(SavedRun(out).site, device)
                    print(f"{job['model']}, a plain loop over a DataLoader: {plain:,.0f} images/s")
                print(f"  fedpeel, {epochs=}, {label}: {rate:,.0f} images/s, {rate / plain:.2f}×")


def _made_up(scratch, side, count):
    rng, file = np.random.default_rng(0), scratch / f"images-{side}.npz"
    images = rng.integers(256, size=(count, side, side, 3), dtype=np.uint8)
    np.savez(file, x=images, y=np.arange(count) % 10)
    return str(file)


def _plain_loop(runtime, device, most=6000):
    """Images a second, in its second epoch."""
    batches = (batch for name in runtime.shares for batch in runtime.batches(name, "train"))
    rows = []
    while len(rows) < most and (batch := next(batches, None)):
        rows += zip(batch.inputs.contiguous(), batch.labels, strict=True)
    loader = DataLoader(rows, runtime.experiment.batch_size, shuffle=True, drop_last=True)
    model = runtime.make().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        started = time.perf_counter()
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the device
    return len(loader) * loader.batch_size / (time.perf_counter() - started)


def _replayed_against_eager(device, scratch):
    """Three tiny rounds each way, with dropout and BatchNorm. Returns the cases that fail."""
    cases = {
        name: {"strategy": {"name": name, **_WITHOUT_DOWNLOADS.get(name, {})}}
        for name in STRATEGIES.entries
    }
    cases |= {f"task={task}": {"task": task} for task in ("simclr", "barlow-twins")}
    cases |= {
        "optimizer=adamw": {"optimizer": "adamw", "lr": 0.001},
        "precision=bf16": {"precision": "bf16"},
        "augment, clip": {"augment": ["flip", "crop", "rotate"], "clip": 1.0},
        "model=small-convnet": {"model": "small-convnet"},  # built in, so its graphs are kept
        "model=resnet18": {"model": "resnet18"},
    }
    differing, counts = [], Counter()
    with patch.dict(STREAMS, {device: _counting(STREAMS[device], counts)}):
        for at, (name, own) in enumerate(cases.items()):
            counts.clear()
            eager, replayed = _both_ways(own, device, scratch / str(at))
            same = _same(eager, replayed)
            print(f"{name}: {counts['replays']} replays, {'the same' if same else 'OTHER'} weights")
            if replayed.summary["notes"] or not (same and counts["replays"]):
                print(*replayed.summary["notes"], sep="\n")
                differing.append(name)
    return differing


def _both_ways(settings, device, out):
    tiny = {"device": device, "rounds": 3, "batch-size": 8, **sources.flatten(UNMEASURED)}
    flat = sources.override(harness.TINY | tiny, sources.flatten(settings))
    ways = {"graphs": False, "streams": 1}, {"graphs": True, "streams": 3}
    return [harness.play(flat | way | {"out": f"{out}-{way['graphs']}"}) for way in ways]


def _same(first, second):
    return harness.bits(first) == harness.bits(second)


def _counting(new_stream, counts):
    def counted_stream(device):
        stream = new_stream(device)
        capture = stream.capture

        def counted_capture(step):
            replay = capture(step)
            return lambda: (counts.update(["replays"]), replay())

        stream.capture = counted_capture
        return stream

    return counted_stream
