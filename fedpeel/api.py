"""Running an experiment from Python."""

import os
from pathlib import Path
from typing import Any

from fedpeel import client_app
from fedpeel.client.runtime import forget_runtime
from fedpeel.config import code, sources
from fedpeel.experiment import Experiment, gather
from fedpeel.report.display import Display
from fedpeel.runs.reader import Run
from fedpeel.server.resume import experiment_to_resume
from fedpeel.server_app import serve
from fedpeel.transport.engines import Engine, InlineGrid

__all__ = ["resume", "run"]

PathLike = str | os.PathLike[str]


def run(file: PathLike | None = None, /, *, quiet: bool = False, **settings: Any) -> Run:
    """Run one experiment, and return its run folder.

    The keys are those of the command line, with `_` for `-` and a dict for a table. Wherever a name
    goes, so does a class, an instance or a function:

        fedpeel.run(data="cifar10", strategy={"name": "fedprox", "mu": 0.1}, batch_size=64)

    Raises `InputError` before any work, or `RunError` if the run has to stop.
    """
    code.refuse_while_importing()
    flat = gather(Path(file) if file else None, sources.flatten(settings))
    return launch(Experiment.from_flat(flat), quiet)


def resume(folder: PathLike, /, *, quiet: bool = False, **settings: Any) -> Run:
    """Continue a stopped run, or extend a finished one to a higher total of `rounds`."""
    code.refuse_while_importing()
    experiment = experiment_to_resume(Path(folder).resolve(), sources.flatten(settings))
    return launch(experiment, quiet, resume=True)


def launch(
    experiment: Experiment, quiet: bool = False, resume: bool = False, may_fork: bool = False
) -> Run:
    """Run the experiment. Only the command line `may_fork`, since it knows its own threads."""
    with Display(quiet=quiet) as display, Engine(client_app.app) as engine:
        engine.callback(forget_runtime)
        # The clients are described in this process, so bad input is refused before Ray starts.
        return serve(
            experiment, InlineGrid(client_app.app), display, engine.workers, resume, may_fork
        )
