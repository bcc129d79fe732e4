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

    Args:
        file: An experiment file, whose settings the keywords override.
        quiet: Print only warnings.
        **settings: The keys of the command line, with `_` for `-` and a dict for a table. Where a
            key takes a name, it also takes a class, an instance or a function.

    Returns:
        The finished run, with its scores and tables.

    Raises:
        InputError: A setting or a file is unusable. Nothing has been trained.
        RunError: The run had to stop. `resume` continues it.

    Example:
        >>> run = fedpeel.run(strategy={"name": "fedprox", "mu": 0.1}, batch_size=64)
        >>> run.accuracy
    """
    code.refuse_while_importing()
    flat = gather(Path(file) if file else None, sources.flatten(settings))
    return launch(Experiment.from_flat(flat), quiet)


def resume(folder: PathLike, /, *, quiet: bool = False, **settings: Any) -> Run:
    """Continue a stopped run, or extend a finished one to a higher total of `rounds`.

    Args:
        folder: The run folder.
        quiet: Print only warnings.
        **settings: Keys that change no finished round, such as `rounds`, `timeout` or `workers`.

    Returns:
        The finished run. It has the same bits as one that never stopped.

    Example:
        >>> fedpeel.resume("runs/NAME", rounds=50)
    """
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
