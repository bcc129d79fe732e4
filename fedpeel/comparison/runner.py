"""Running a comparison. Started again, it does only what is left."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import PositiveInt

from fedpeel import client_app
from fedpeel.api import PathLike
from fedpeel.callbacks.watchers import Watchers
from fedpeel.client.runtime import forget_runtime
from fedpeel.comparison.holdouts import with_each_domain
from fedpeel.comparison.index import INDEX, Index, Member, Options
from fedpeel.comparison.jobs import Job, at_once, in_turn
from fedpeel.comparison.labels import is_part_of_problem
from fedpeel.comparison.probing import probe_as_published
from fedpeel.comparison.sweeps import Trial, only, overruled, trials
from fedpeel.config import code, fingerprints, sources
from fedpeel.config.dependencies import digest_of
from fedpeel.config.sources import Flat
from fedpeel.errors import InputError, code_of
from fedpeel.experiment import gather
from fedpeel.report.comparison_page import check_target
from fedpeel.report.display import Brief, Display
from fedpeel.report.published import Published
from fedpeel.report.standings import word_for
from fedpeel.runs import migrate
from fedpeel.runs.files import locked
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.notebook import framed_report
from fedpeel.runs.reader import Run
from fedpeel.runs.tables import unescape
from fedpeel.server.plan import Plan
from fedpeel.server.planning import prepare, references
from fedpeel.server.resume import PRACTICAL
from fedpeel.text import counted
from fedpeel.training import hardware
from fedpeel.training.hardware import remote_address
from fedpeel.transport.engines import InlineGrid

_CORRECTIONS = "1"
"""Counts the corrections of results under some settings, so that older runs are not reused."""


class CompareOptions(Options):
    only: tuple[str, ...] = ()
    """The methods to run, of those that the other keys give. Default: all."""
    run_reports: bool = True
    """Whether each run gets a report of its own, which takes a few seconds."""
    parallel: PositiveInt | None = None
    """Runs at once, each in a process of its own. Default: as many as fill the GPUs, else 1."""
    published: tuple[Published, ...] = ()
    """A paper's accuracies, to show beside these. Each is a `[[published]]` table of the file."""


@dataclass(frozen=True)
class Comparison:
    """The runs of `fedpeel.compare`, and their table."""

    path: Path
    runs: list[Run]
    """The runs that finished."""
    failures: dict[str, str]
    """Why each of the other runs failed, by the name of its folder."""

    @property
    def table(self) -> pd.DataFrame:
        """The content of table.csv, with a row for each method."""
        labels = dict.fromkeys(("condition", "method", "settings", "name"), unescape)
        file = self.path / "table.csv"
        return pd.read_csv(file, converters=labels, keep_default_na=False, na_values=[""])

    def _repr_html_(self) -> str | None:
        """Return what a notebook shows: the report."""
        return framed_report(self.path)


def compare(file: PathLike | None = None, /, *, quiet: bool = False, **settings: Any) -> Comparison:
    """Run every combination of the listed values, and write one report.

    A run that fails does not stop the others. Called again, it does only what is left.

    Args:
        file: An experiment file, whose settings the keywords override.
        quiet: Print only warnings.
        **settings: The keys of `fedpeel.run`. A list of values is swept.

    Returns:
        The finished runs, their table, and the reasons of any failures.

    Example:
        >>> comparison = fedpeel.compare(strategy=["fedavg", "fedbn"], seed=[0, 1, 2])
        >>> comparison.table
    """
    code.refuse_while_importing()
    return launch(gather(Path(file) if file else None, sources.flatten(settings)), quiet)


def launch(flat: Flat, quiet: bool = False) -> Comparison:
    options = CompareOptions.from_table(
        {key: flat[key] for key in flat if CompareOptions.has_key(key)}
    )
    every = trials({key: flat[key] for key in flat if not CompareOptions.has_key(key)})
    every = with_each_domain(every)
    wanted = only(every, options.only)
    if options.across:
        word_for(options.across, (f"{each.condition} {each.settings}".strip() for each in wanted))
    folder = Path(options.out) if options.out else _default_folder(every)
    if not (folder / INDEX).exists():
        RunFolder(folder).refuse_if_used()
    with Brief(quiet=quiet) as display, ExitStack() as cleanup:
        cleanup.callback(forget_runtime)
        display.say(f"{counted(len(wanted), 'run')}, in {folder}")
        for key in overruled(flat):
            cure = "Choose among them with `only=`" if key == "strategy" else "Change it there"
            display.warn(f"`{key}` is not used, since each [[methods]] table has its own. {cure}.")
        has_rivals = len({trial.experiment.strategy.name for trial in every}) > 1
        plans = [_prepare(trial, display, has_rivals) for trial in wanted]
        parallel = min(len(plans), options.parallel or _room_on_gpus(plans))
        if parallel > 1:
            plans = [
                _inline(trial, plan, parallel) for trial, plan in zip(wanted, plans, strict=True)
            ]
        members = [_member(trial, plan, folder) for trial, plan in zip(wanted, plans, strict=True)]
        notes = dict.fromkeys(note for plan in plans for note in plan.population.notes)
        for note in [*notes, *(plans[0].caveats() if parallel == 1 else [])]:
            display.warn(note)
        together = f", {parallel} runs at once" if parallel > 1 else ""
        display.say(f"engine: {plans[0].outline()['engine']}{together}")
        check_target(options.target, plans[0].experiment.headline)
        # A tracker that is out of reach now is refused. One that fails later stops no run.
        callbacks = {name for plan in plans for name in plan.experiment.callbacks}
        Watchers(sorted(callbacks), display.say, display.warn)
        cleanup.enter_context(locked(folder))
        index = Index(
            target=options.target,
            best_round=options.best_round,
            across=options.across,
            published=options.published,
            runs=members,
        )
        index.write(folder)
        jobs = [
            Job(
                plan, folder / member.folder, f"[{at}/{len(wanted)}] {trial}: ", options.run_reports
            )
            for at, (trial, plan, member) in enumerate(zip(wanted, plans, members, strict=True), 1)
        ]
        outcomes = in_turn(jobs, display) if parallel == 1 else at_once(jobs, parallel, quiet)
        cleanup.callback(outcomes.close)
        runs, failures = [], {}
        for job, failure in zip(jobs, outcomes, strict=True):
            if failure is None:
                runs.append(Run(job.path))
            else:
                failures[job.path.name] = failure
                display.warn(f"{job.title}failed. {failure}")
        probe_as_published(runs, options.published, display)
        display.progress("writing the report")
        index.report(folder).show(display)
    return Comparison(folder, runs, failures)


def _prepare(trial: Trial, display: Display, has_rivals: bool) -> Plan:
    experiment, model = trial.experiment, trial.experiment.model
    if has_rivals and experiment.strategy.suited_model(model).initial_rank != model.initial_rank:
        # All methods start from the same weights, unless the settings say otherwise.
        experiment = experiment.with_values(model=model.model_copy(update={"initial_rank": 0.0}))
    try:
        plan = prepare(InlineGrid(client_app.app), experiment, display)
        plan.server_modules()  # so that no run begins if one would be refused
        if plan.experiment.evaluate.all_clients is not None:
            return plan
        # The table's rounds to a target come from the curves.
        evaluate = plan.experiment.evaluate.model_copy(update={"all_clients": True})
        return replace(plan, experiment=plan.experiment.with_values(evaluate=evaluate))
    except InputError as error:
        raise InputError(f"{trial}: {error}", code=code_of(error, "settings.invalid")) from None


def _room_on_gpus(plans: list[Plan]) -> int:
    if any(plan.experiment.device != "cuda" for plan in plans) or remote_address():
        return 1
    largest = max(plan.population.client_bytes for plan in plans)
    return hardware.choose_workers(
        plans[0].population.machine, len(plans), largest, None, on_gpu=True
    )


def _inline(trial: Trial, plan: Plan, parallel: int) -> Plan:
    threads = trial.experiment.threads or hardware.choose_threads(plan.population.machine, parallel)
    experiment = plan.experiment.with_values(engine="inline", workers=1, threads=threads)
    return replace(plan, experiment=experiment)


def _member(trial: Trial, plan: Plan, folder: Path) -> Member:
    table = trial.experiment.as_table()
    older = _run_name(trial, plan, migrate.as_first_saved(table))
    return Member(
        folder=older if (folder / older).exists() else _run_name(trial, plan, table),
        method=trial.method,
        settings=trial.settings,
        condition=trial.condition,
        rounds=plan.experiment.rounds,
    )


def _run_name(trial: Trial, plan: Plan, table: dict[str, Any]) -> str:
    """Return a folder name from all that decides the run's result, so a change makes a new run."""
    flat = sources.flatten(table)
    decisive = {key: flat[key] for key in flat.keys() - PRACTICAL}
    stem = _slug(plan.experiment.strategy.name.rpartition(":")[2])
    named = (value for key, value in decisive.items() if key.startswith(("strategy.", "model.")))
    files = (
        Path(each) for each in named if isinstance(each, str) and Path(each[:200]).is_absolute()
    )
    others = {str(file): fingerprints.of_file(file) for file in files if file.is_file()}
    experiment = trial.experiment
    # What a function gives as `data` is in `shares`.
    own = [each for each in references(experiment) if each != experiment.data.name]
    others |= {"values": digest_of(own)} if own else {}
    if experiment.leaves_clients_out or experiment.freeze or experiment.init:
        others["corrections"] = _CORRECTIONS
    if plan.experiment.model.initial_rank and not experiment.model.initial_rank:
        others["start"] = "the method's own"
    if plan.experiment.lr != experiment.lr:
        others["lr"] = str(plan.experiment.lr)
    if experiment.init:
        others["init"] = fingerprints.of_file(Path(experiment.init, "checkpoint/manifest.json"))
    content = _hash(decisive, plan.population.shares, plan.code | others, plan.objects)
    return f"{stem}-seed{plan.experiment.seed}-{content}"


def _default_folder(wanted: list[Trial]) -> Path:
    """Return a folder that the same command finds again, also with more methods or seeds."""
    tables = [trial.experiment.as_table() for trial in wanted]
    stem = Path("runs").resolve() / f"compare-{_slug(Path(wanted[0].experiment.data.name).name)}"
    older = Path(f"{stem}-{_hash_of_problems(map(migrate.as_first_saved, tables))}")
    return older if older.exists() else Path(f"{stem}-{_hash_of_problems(tables)}")


def _hash_of_problems(tables: Iterable[dict[str, Any]]) -> str:
    flats = map(sources.flatten, tables)
    problems = ({key: flat[key] for key in flat if is_part_of_problem(key)} for flat in flats)
    return _hash(sorted({_hash(problem) for problem in problems}))


def _slug(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")[:40] or "own"


def _hash(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:10]
