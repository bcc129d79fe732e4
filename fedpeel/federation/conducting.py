"""A run from its first commit to its report."""

import math
import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from flwr.serverapp import Grid

from fedpeel import callbacks
from fedpeel.errors import InputError, RunError, located
from fedpeel.federation import closing, tally, timetable
from fedpeel.federation.coordinator import Coordinator
from fedpeel.federation.opening import Opening
from fedpeel.federation.plan import Plan
from fedpeel.federation.resuming import check_continuation
from fedpeel.federation.rounds import Round
from fedpeel.report.display import Display
from fedpeel.runs.commits import Committer
from fedpeel.runs.files import fresh_folder, locked
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest
from fedpeel.runs.results import RoundResult
from fedpeel.training.hardware import pinned_threads

Workers = Callable[[Plan], AbstractContextManager[Grid]]
_MOST_NOTES = 20


def conduct(plan: Plan, workers: Workers, display: Display, resume: bool = False) -> Path:
    """Run the rounds that are left, and return the run folder."""
    opening = None if resume else Opening(plan)
    label = re.sub(r"\W+", "-", plan.experiment.strategy.name.rpartition(":")[2]).lower()
    path = Path(plan.experiment.out or fresh_folder(Path("runs").resolve(), label))
    plan = replace(plan, experiment=plan.experiment.with_values(out=str(path)))
    experiment, folder = plan.experiment, RunFolder(path)
    with locked(path), pinned_threads(experiment.threads or 1), ExitStack() as cleanup:
        manifest = folder.manifest() if resume else None
        if manifest is not None:
            check_continuation(folder, manifest, plan)
            exported = manifest.exports.keys() == manifest.problem.clients.keys()
            if folder.is_finished() and exported and timetable.is_over(experiment, manifest):
                display.say("This run has finished. A higher rounds=N or patience=N extends it.")
                return path
        elif not resume:
            folder.refuse_if_used()
        start = manifest or opening or Opening(plan)
        notes = plan.roster.notes + plan.caveats() + timetable.caveats(experiment)
        notes += start.warnings if isinstance(start, Opening) else []
        display.outline(plan.outline() | {"folder": str(path)}, notes)
        cleanup.enter_context(_recording_failure(folder))
        folder.lay_out(experiment.as_table())
        manifest = (
            start.commit(plan, folder)
            if isinstance(start, Opening)
            else _reopen(folder, start, plan)
        )
        folder.publish(manifest, "running")
        first = manifest.last.round + 1
        display.begin(first, experiment.rounds, experiment.metric)
        watchers = [callbacks.start(name, path, first, cleanup) for name in experiment.callbacks]
        clock = time.monotonic() - manifest.seconds
        with workers(plan) as grid, Committer(folder, manifest) as committer:
            coordinator = Coordinator(plan, folder, committer, grid, display)
            while not timetable.is_over(experiment, manifest):
                manifest, result = _advance(coordinator, manifest, clock)
                # A callback may read the folder or stop the run, and a site deletes by the commit.
                if watchers or manifest.at_sites:
                    manifest = committer.settle(manifest)
                for watch in watchers:
                    watch(result)
            manifest = closing.close(coordinator, committer.settle(manifest))
        folder.publish(manifest, "finished")
    return path


def _reopen(folder: RunFolder, manifest: Manifest, plan: Plan) -> Manifest:
    folder.publish(manifest, "running")
    folder.remove_report()
    folder.roll_back(manifest)
    changes = {"settings": plan.experiment.as_table(), "exports": {}}
    return folder.commit(manifest.model_copy(update=changes), {})


def _advance(
    coordinator: Coordinator, manifest: Manifest, clock: float
) -> tuple[Manifest, RoundResult]:
    plan, experiment = coordinator.plan, coordinator.plan.experiment
    round = Round(coordinator, manifest.last, timetable.measurements(experiment, manifest))
    end = round.play()
    scored = tally.Tally(round.number, plan.roster, round.clients)
    result = scored.result(experiment.lr * experiment.schedule.factor(round.number), round.records)
    end = end.model_copy(update={"scores": result.scores or manifest.last.scores})
    changes = {
        "last": end,
        "best": end if timetable.improves(experiment, result, manifest.best) else manifest.best,
        "history": timetable.history(experiment, manifest.history, end),
        "confusion": coordinator.keep(scored.confusion) or manifest.confusion,
        "totals": {
            name: total + sum(row[name] for row in result.clients)
            for name, total in manifest.totals.items()
        },
        "unresumable": round.unresumable or manifest.unresumable,
        "seconds": time.monotonic() - clock,
        "notes": [*manifest.notes, *round.warnings][:_MOST_NOTES],
    }
    for warning in round.warnings:
        coordinator.display.warn(warning)
    # A guess scores log(classes), and a loss can grow far beyond that long before it is NaN.
    classes = len(plan.roster.classes)
    if experiment.task.needs_labels and (result.loss or 0) > 20 * math.log(classes):
        coordinator.display.warn(
            f"round {round.number}: the loss is {result.loss:.3g}, so training seems to diverge. "
            f"Try a lower lr than {experiment.lr:g}."
        )
    rows = {"clients": result.clients, "layers": result.layers, "metrics": result.metrics}
    rows["embeddings"] = list(
        tally.embedding_rows(round.number, round.clients, plan.roster.classes)
    )
    report = partial(coordinator.display.round_done, result)
    return coordinator.committer.submit(manifest.model_copy(update=changes), rows, report), result


@contextmanager
def _recording_failure(folder: RunFolder) -> Iterator[None]:
    """Leave the folder at its last commit, marked as failed, and say how to go on."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception):
            message = "Interrupted."
        elif isinstance(error, OSError):
            message = f"Could not use {error.filename or folder.path}: {error.strerror or error}."
        else:
            message = str(error) if isinstance(error, InputError | RunError) else located(error)
        if isinstance(error, Exception) and not isinstance(error, InputError | RunError):
            folder.log("The server stopped", traceback.format_exc())
        advice = ""
        with suppress(OSError, RunError):
            if manifest := folder.manifest():
                deployed = f"submit the app with resume='{folder.path}'"
                how = deployed if manifest.at_sites else f"fedpeel resume {folder.path}"
                advice = f"\nThe run is saved as of round {manifest.last.round}."
                advice += f" To continue: {how}" * (not manifest.unresumable)
                folder.roll_back(manifest)
                folder.publish(manifest, "failed", message)
        if (folder.path / "errors.log").exists():
            advice += f"\nTracebacks: {folder.path / 'errors.log'}"
        if not isinstance(error, Exception):
            error.add_note(advice.strip())
            raise
        raise (InputError if isinstance(error, InputError) else RunError)(
            message + advice
        ) from error
