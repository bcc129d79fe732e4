"""Timing a run's rounds as a user sees them end: each when its commit is on the disk."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

import psutil

import fedpeel
from fedpeel import client_app
from fedpeel.client.runtime import forget_runtime
from fedpeel.engines import Engine, InlineGrid
from fedpeel.experiment import Experiment, gather
from fedpeel.report.display import Display
from fedpeel.server_app import serve
from fedpeel.settings import sources

UNMEASURED = {"evaluate": {"every": 1000}, "analysis": {"every": 0}}


@dataclass
class Timing:
    moments: list = field(default_factory=list)
    last: fedpeel.RoundResult = None
    memory: int = 0
    """Bytes of all processes, at the end."""

    @property
    def seconds(self):
        """Of each round after the first."""
        return [later - earlier for earlier, later in pairwise(self.moments)]

    @property
    def samples(self):
        return sum(row["train_samples"] for row in self.last.clients)


def timed_rounds(count, **settings):
    """The run is stopped before its last round, which would be scored and studied.

    A callback would not do, since a run that has one waits for each commit.
    """
    timing = Timing()

    class Clock(Display):
        def round_done(self, result):
            if result.round <= count:
                timing.moments.append(time.perf_counter())
                timing.last = result

        def progress(self, *_):
            if len(timing.moments) == count:
                everybody = [psutil.Process(), *psutil.Process().children(recursive=True)]
                timing.memory = sum(each.memory_full_info().pss for each in everybody)
                raise fedpeel.RunError("timed")

    flat = gather(None, sources.flatten(settings | {"rounds": count + 2}))
    with Engine(client_app.app) as engine, suppress(fedpeel.RunError):
        engine.callback(forget_runtime)
        grid, display = InlineGrid(client_app.app), Clock(quiet=True)
        serve(Experiment.from_flat(flat), grid, display, engine.workers)
    assert len(timing.moments) == count, f"the run in {settings['out']} failed"
    return timing
