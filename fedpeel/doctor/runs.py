"""Runs without output or a report, and the time that their rounds take."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import pairwise

import psutil

from fedpeel import client_app
from fedpeel.config.sources import Flat
from fedpeel.errors import RunError
from fedpeel.experiment import Experiment, gather
from fedpeel.report.display import Display
from fedpeel.runs.reader import Run
from fedpeel.runs.results import RoundResult
from fedpeel.server.planning import prepare
from fedpeel.server.run import run_rounds
from fedpeel.transport.engines import Engine, InlineGrid

UNMEASURED: Flat = {"evaluate.every": 1000, "analysis.every": 0}
_TIMED = "run.timed"


class _Silent(Display):
    def __init__(self) -> None:
        super().__init__(quiet=True)

    def warn(self, text: str) -> None:
        pass


def run_on(engine: Engine, settings: Flat, display: Display | None = None) -> Run:
    display = display or _Silent()
    experiment = Experiment.from_flat(gather(None, settings))
    plan = prepare(InlineGrid(client_app.app), experiment, display)
    return Run(run_rounds(plan, engine.workers, display))


class Timing(_Silent):
    """Notes when each round's commit is on the disk, and stops the run after `count` rounds.

    A callback would not do, since a run that has one waits for each commit.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        self._moments: list[float] = []
        self.results: list[RoundResult] = []
        self.engine = ""
        self.memory = 0
        """The bytes of memory that this process and its children use at the end."""

    @property
    def seconds(self) -> list[float]:
        """The duration of each round after the first."""
        return [later - earlier for earlier, later in pairwise(self._moments)]

    @property
    def samples(self) -> int:
        """The number of samples that a round trains on."""
        return sum(row["train_samples"] for row in self.results[-1].clients)

    def outline(self, facts: Mapping[str, str], notes: Iterable[str]) -> None:
        self.engine = facts["engine"]

    def round_done(self, result: RoundResult, remark: str = "") -> None:
        if result.round <= self._count:
            self._moments.append(time.perf_counter())
            self.results.append(result)

    def progress(self, activity: str, done: int = 0, total: int = 0) -> None:
        if len(self._moments) == self._count:
            everybody = [psutil.Process(), *psutil.Process().children(recursive=True)]
            for process in everybody:
                with suppress(psutil.Error, AttributeError):  # only Linux has this measure
                    self.memory += process.memory_full_info().pss
            raise RunError("The timed rounds are done.", code=_TIMED)


def timed_rounds(engine: Engine, count: int, settings: Flat) -> Timing:
    """Time `count` rounds. The run stops before its last round, which it would score and study."""
    timing = Timing(count)
    try:
        run_on(engine, settings | {"rounds": count + 2}, timing)
    except RunError:
        if len(timing.results) < count:
            raise
    return timing
