"""Tiny runs that show whether graphs, streams and Ray end with the bits of eager training."""

import importlib.util
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp

import torch

from fedpeel.config.sources import Flat
from fedpeel.doctor.runs import run_on
from fedpeel.runs.reader import Run
from fedpeel.strategies.base import Strategy
from fedpeel.testing import harness
from fedpeel.text import listed
from fedpeel.training.client import Step
from fedpeel.transport.engines import Engine

_CASES: dict[str, Flat] = {
    "FedAvg": {"model": "small-convnet", "augment": ["flip", "crop"]},
    "SCAFFOLD": {"model": "small-convnet", "strategy": "scaffold", "schedule": "cosine"},
    "ResNet-18": {"model": "resnet18", "optimizer": "adamw", "lr": 0.001, "analysis.every": 0},
    "dropout": {},
}
_EAGER: Flat = {"graphs": False, "streams": 1}


class MismatchError(Exception):
    """A test ran to its end, but gave the wrong result."""


class Waiting(Strategy):
    """A method that CUDA refuses to capture, and whose trace does not show why."""

    def gradients(self, step: Step) -> None:
        torch.get_device_module(step.output.device).synchronize()


@dataclass
class Trials:
    """The tests of exactness. Each returns a sentence about what it found, or raises an error."""

    device: str
    folder: Path
    engine: Engine
    _eager: dict[str, Run] = field(default_factory=dict)

    def graphs(self) -> str:
        return self._fast_path("graphs", {"graphs": True, "streams": 1})

    def streams(self) -> str:
        return self._fast_path("graphs and streams", {"graphs": True, "streams": 3})

    def ray(self) -> str:
        if not importlib.util.find_spec("ray"):
            return "not installed, so clients train in one process"
        self._same_as_eager("dropout", {"engine": "ray"})
        return "the same bits as eager training in one process"

    def recovery(self) -> str:
        run = self._run({"strategy": f"{__name__}:Waiting", "streams": 1, "model": "small-convnet"})
        if harness.bits(run) != harness.bits(self._run({"model": "small-convnet"} | _EAGER)):
            raise MismatchError("other weights than eager training after a capture had failed")
        if run.summary["training"]["check"] != "failed":
            return "not tried: a step that waits for the device was captured"
        return "the same bits as eager training after a capture that fails"

    def _fast_path(self, path: str, settings: Flat) -> str:
        for case in _CASES:
            # A run that has fallen back has the right bits too, so its summary has to be read.
            found = self._same_as_eager(case, settings).summary["training"]
            if (found["path"], found["check"]) != (path, "same bits"):
                why = found["reason"] or f"its check says `{found['check']}`"
                raise MismatchError(f"{case} ended on the path `{found['path']}`: {why}")
        return f"the same bits as eager training: {listed(_CASES)}"

    def _same_as_eager(self, case: str, settings: Flat) -> Run:
        if case not in self._eager:
            self._eager[case] = self._run(_CASES[case] | _EAGER)
        run = self._run(_CASES[case] | settings)
        if harness.bits(run) != harness.bits(self._eager[case]):
            raise MismatchError(f"{case} ended with other weights than eager training")
        return run

    def _run(self, settings: Flat) -> Run:
        place = {"device": self.device, "batch-size": 8, "out": mkdtemp(dir=self.folder)}
        return run_on(self.engine, harness.TINY | place | settings)
