"""Telling runs apart by their settings."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedpeel.config import Component, sources
from fedpeel.errors import InputError
from fedpeel.report.standings import Entry
from fedpeel.runs.reader import Run

# A method may choose these. Any other setting changes the problem or the budget.
_TUNABLE = {
    *("strategy", "lr", "momentum", "weight-decay", "optimizer", "batch-size"),
    *("schedule", "clip", "augment", "freeze"),
}
_INCIDENTAL = {
    *("seed", "partition.seed", "strategy", "out", "callbacks", "timeout", "min-clients", "metric"),
    "lower-is-better",
    *("engine", "workers", "threads", "device", "channels-last", "stage"),
    *("streams", "graphs", "deterministic"),
    *("evaluate.every", "analysis.every", "analysis.samples", "analysis.layers"),
    "evaluate.all-clients",
}


def is_tunable(key: str) -> bool:
    return key.partition(".")[0] in _TUNABLE


def is_part_of_problem(key: str) -> bool:
    return not is_tunable(key) and key not in _INCIDENTAL


def shown(value: Any) -> str:
    """A value in short: a path without its folders."""
    if isinstance(value, Component):
        return shown(value.name)
    if isinstance(value, Mapping):
        return ",".join(map(shown, value.values()))
    if isinstance(value, list | tuple):
        return f"[{','.join(map(shown, value))}]"
    return str(getattr(value, "__name__", value)).replace("\\", "/").rpartition("/")[2]


def spelled(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key.removeprefix('strategy.')}={shown(at)}" for key, at in settings.items())


def entries_for(runs: Sequence[Run]) -> list[Entry]:
    """Label runs that were made one by one. Those that differ only in their seed share a row."""
    flats = [sources.flatten(run.settings) for run in runs]
    entries: dict[tuple[str, ...], Entry] = {}
    for run, flat in zip(runs, flats, strict=True):
        if run.summary["status"] != "finished":
            raise InputError(f"{run.path} has not finished. Continue it: fedpeel resume {run.path}")
        kin = [other for other in flats if other.get("strategy") == flat.get("strategy")]
        differing = {
            key: value
            for key, value in flat.items()
            if key not in _INCIDENTAL
            and any(other.get(key) != value for other in (kin if "strategy." in key else flats))
        }
        tuned = {key: value for key, value in differing.items() if is_tunable(key)}
        condition = {key: value for key, value in differing.items() if key not in tuned}
        entry = Entry(run, shown(flat.get("strategy")), spelled(tuned), spelled(condition))
        seeds = f"{flat.get('seed')} {flat.get('partition.seed')}"
        twin = entries.setdefault((entry.condition, entry.method, entry.settings, seeds), entry)
        if twin is not entry:
            raise InputError(
                f"{twin.run.path} and {run.path} have the same settings and seed, so they would "
                "count as two seeds. Leave one out."
            )
    return list(entries.values())
