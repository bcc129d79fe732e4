"""`fedpeel doctor`: what a machine has, whether it trains correctly, and how fast."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from fedpeel import client_app
from fedpeel.client.runtime import forget_runtime
from fedpeel.doctor import bits, machine, speed
from fedpeel.errors import describe
from fedpeel.training import gpus
from fedpeel.training.streams import STREAMS
from fedpeel.transport.engines import Engine
from fedpeel.transport.engines.cluster import environment


def examine(say: Callable[[str], None]) -> int:
    """Run every test, `say` a line for each, and return how many have failed."""
    for name, fact in machine.facts().items():
        say(f"{name:<10} {fact}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    failed = 1 if gpus.why_unusable() else 0
    with (
        tempfile.TemporaryDirectory(prefix="fedpeel-") as folder,
        environment({"FEDPEEL_CACHE": folder, "RAY_ADDRESS": "local"}),
        Engine(client_app.app) as engine,
    ):
        engine.callback(forget_runtime)
        for name, test in _tests(device, Path(folder), engine).items():
            try:
                say(f"{name:<10} {test()}")
            except Exception as error:
                failed += 1
                cause = str(error) if isinstance(error, bits.MismatchError) else describe(error)
                say(f"{name:<10} FAILED: {cause[:400]}")
    return failed


def _tests(device: str, folder: Path, engine: Engine) -> dict[str, Callable[[], str]]:
    trials = bits.Trials(device, folder, engine)
    timed = {job.model: partial(speed.compared, job, device, folder, engine) for job in speed.JOBS}
    if device not in STREAMS:
        untried = dict.fromkeys(("graphs", "streams"), lambda: "not tried: they need a GPU")
        return {**untried, "Ray": trials.ray, **timed}
    exact = {"graphs": trials.graphs, "streams": trials.streams, "Ray": trials.ray}
    # A failed capture comes last, since it could leave CUDA unusable.
    return {**exact, **timed, "recovery": trials.recovery}
