"""Running a comparison. Started again, it does only what is left."""

import hashlib
import json
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from fedpeel import client_app
from fedpeel.api import PathLike
from fedpeel.comparison.index import INDEX, Index, Member, Options
from fedpeel.comparison.labels import is_part_of_problem
from fedpeel.comparison.sweeps import Trial, trials
from fedpeel.engines import Engine, InlineGrid
from fedpeel.errors import InputError, RunError
from fedpeel.experiment import gather
from fedpeel.federation.conducting import conduct
from fedpeel.federation.node import opening
from fedpeel.federation.plan import Plan, prepare
from fedpeel.federation.resuming import PRACTICAL, experiment_to_resume
from fedpeel.report.display import Brief, Display
from fedpeel.report.run_page import write_report
from fedpeel.runs.files import locked
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.reader import Run
from fedpeel.settings import code, fingerprints, sources
from fedpeel.settings.sources import Flat
from fedpeel.text import counted, percent


class _Options(Options):
    run_reports: bool = True
    """Whether each run gets a report of its own, which takes a few seconds."""


@dataclass(frozen=True)
class Comparison:
    path: Path
    runs: list[Run]
    """Those that finished."""
    failures: dict[str, str]
    """Why each of the others did not."""

    @property
    def table(self) -> pd.DataFrame:
        """table.csv: a row for each method."""
        return pd.read_csv(self.path / "table.csv")


def compare(file: PathLike | None = None, /, *, quiet: bool = False, **settings: Any) -> Comparison:
    """Run every combination of the listed values, and write one report.

        fedpeel.compare(strategy=["fedavg", "fedbn"], seed=[0, 1, 2])

    A run that fails does not stop the others: see `failures`.
    """
    code.refuse_while_importing()
    return launch(gather(Path(file) if file else None, sources.flatten(settings)), quiet)


def launch(flat: Flat, quiet: bool = False) -> Comparison:
    options = _Options.from_table({key: flat[key] for key in flat if _Options.has_key(key)})
    wanted = trials({key: flat[key] for key in flat if not _Options.has_key(key)})
    folder = Path(options.out) if options.out else _default_folder(wanted)
    if not (folder / INDEX).exists():
        RunFolder(folder).refuse_if_used()
    with Brief(quiet=quiet) as display, Engine(client_app.app) as engine:
        engine.callback(opening.forget)
        display.say(f"{counted(len(wanted), 'run')}, in {folder}")
        plans = [_prepare(trial, display) for trial in wanted]
        members = [_member(trial, plan) for trial, plan in zip(wanted, plans, strict=True)]
        for note in plans[0].roster.notes:
            display.warn(note)
        display.say(f"engine: {plans[0].outline()['engine']}")
        engine.enter_context(locked(folder))
        index = Index(target=options.target, best_round=options.best_round, runs=members)
        index.write(folder)
        runs, failures = [], {}
        for number, (trial, plan, member) in enumerate(zip(wanted, plans, members, strict=True), 1):
            display.prefix = f"[{number}/{len(wanted)}] {trial}: "
            try:
                run = _finish(plan, folder / member.folder, engine, display)
                if options.run_reports and not (run.path / "report.html").exists():
                    write_report(run)
                runs.append(run)
            except (InputError, RunError) as error:
                failures[member.folder] = str(error)
                display.warn(f"{display.prefix}failed. {error}")
        display.prefix = ""
        display.progress("writing the report")
        index.report(folder).show(display)
    return Comparison(folder, runs, failures)


def _prepare(trial: Trial, display: Display) -> Plan:
    try:
        return prepare(InlineGrid(client_app.app), trial.experiment, display)
    except InputError as error:
        raise InputError(f"{trial}: {error}") from None


def _finish(plan: Plan, path: Path, engine: Engine, display: Display) -> Run:
    started, begun = time.monotonic(), (path / "experiment.toml").exists()
    if RunFolder(path).is_finished():
        outcome = "already finished"
    else:
        experiment = plan.experiment.with_values(out=str(path))
        if begun:
            # What was chosen from the machine has to stay as it was chosen then.
            flat = sources.flatten(experiment.as_table())
            experiment = experiment_to_resume(
                path, {at: flat[at] for at in PRACTICAL & flat.keys()}
            )
        conduct(replace(plan, experiment=experiment), engine.workers, display, resume=begun)
        outcome = f"{'resumed, ' * begun}{time.monotonic() - started:.0f} s"
    run, experiment = Run(path), plan.experiment
    if run.settings["rounds"] != experiment.rounds:
        raise InputError(f"{path} was extended afterwards. Move it away to have it run anew.")
    # Where settings are yet to be chosen, their test scores are better left unseen.
    split = "validation" if plan.validates else "test"
    score = percent(run.score(experiment.metric, experiment.stage, split))
    display.say(f"{display.prefix}{split} {experiment.metric} {score} ({outcome})")
    return run


def _member(trial: Trial, plan: Plan) -> Member:
    """A run's folder is named by all that decides its result, so a change makes a new run."""
    flat = sources.flatten(trial.experiment.as_table())
    decisive = {key: flat[key] for key in flat.keys() - PRACTICAL}
    stem = _slug(plan.experiment.strategy.name.rpartition(":")[2])
    named = (value for key, value in decisive.items() if key.startswith(("strategy.", "model.")))
    files = (
        Path(each) for each in named if isinstance(each, str) and Path(each[:200]).is_absolute()
    )
    others = {str(file): fingerprints.of_file(file) for file in files if file.is_file()}
    content = _hash(decisive, plan.roster.shares, plan.code | others, plan.objects)
    return Member(
        folder=f"{stem}-seed{plan.experiment.seed}-{content}",
        method=trial.method,
        settings=trial.settings,
        condition=trial.condition,
        rounds=plan.experiment.rounds,
    )


def _default_folder(wanted: list[Trial]) -> Path:
    """The same command finds its folder again, and so does one with more methods or seeds."""
    problems = []
    for trial in wanted:
        flat = sources.flatten(trial.experiment.as_table())
        problems.append({key: flat[key] for key in flat if is_part_of_problem(key)})
    data = _slug(Path(wanted[0].experiment.data.name).name)
    distinct = sorted({_hash(problem) for problem in problems})
    return Path("runs").resolve() / f"compare-{data}-{_hash(distinct)}"


def _slug(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")[:40] or "own"


def _hash(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:10]
