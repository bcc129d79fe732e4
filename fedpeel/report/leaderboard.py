"""The tables of a comparison."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedpeel.report.standings import Standing, within_noise
from fedpeel.report.table import Strong, Table
from fedpeel.runs.results import STAGES
from fedpeel.text import percent, quantity

_SCORE_COLUMNS = {stage: stage for stage in STAGES} | {
    "best_validation": "at the best validation round",
    "best_test_round": "best round on test (optimistic)",
}


@dataclass(frozen=True)
class Leaderboard:
    standings: Sequence[Standing]
    target: float | None = None
    best_round: bool = False

    @property
    def conditions(self) -> dict[str, list[Standing]]:
        names = dict.fromkeys(standing.condition for standing in self.standings)
        return {name: [each for each in self.standings if each.condition == name] for name in names}

    def target_for(self, condition: str) -> float:
        """Unless one is given, the weakest method's last score, rounded down to a whole point."""
        means = [_mean(each.scores(each.stage)) for each in self.conditions[condition]]
        weakest = min((mean for mean in means if mean is not None), default=0)
        return math.floor(round(100 * weakest, 6)) / 100 if self.target is None else self.target

    def leader(self, condition: str, stage: str) -> Standing:
        return max(self.conditions[condition], key=lambda each: _mean(each.scores(stage)) or 0)

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        """A row of numbers for each standing, as table.csv holds them."""
        return [self._record(each) for each in self._in_order()]

    def scores(self) -> Table:
        first = self.standings[0]
        columns = {
            key: title
            for key, title in _SCORE_COLUMNS.items()
            if any(record.get(f"{key}_mean") is not None for record in self.records)
        }
        caption = (
            f"Test {first.metric} (%) in the last round, mean ± standard deviation over seeds. The "
            "highest is marked, and ≈ marks a score within the seeds' noise of it (t-test, 5%)."
        )
        if columns.keys() - set(STAGES):
            caption += f" The scores of other rounds are {first.stage}."
        if any(record["seeds"] < 2 for record in self.records):
            caption += " With one seed the noise is unknown."
        cells = [
            [str(record["seeds"]), *(_score_cell(record, key) for key in columns)]
            for record in self.records
        ]
        return self._table("Results", ["seeds", *columns.values()], cells, caption)

    def costs(self) -> Table:
        first = self.standings[0]
        header = [
            "traffic",
            "training",
            "target",
            "rounds to it",
            "traffic to it",
            "training to it",
        ]
        caption = (
            "Cost in all, and until the mean over seeds first reaches the target "
            f"{first.stage} {first.metric}. Traffic is both ways."
        )
        return self._table("Cost", header, list(map(_cost_cells, self.records)), caption)

    def _table(self, title: str, header: list[str], cells: list[list[str]], caption: str) -> Table:
        names = ["condition"] * any(self.conditions) + ["method"]
        rows = [
            [*[each.condition] * any(self.conditions), each.label, *row]
            for each, row in zip(self._in_order(), cells, strict=True)
        ]
        return Table(title, [*names, *header], rows, caption, text_columns=len(names))

    def _in_order(self) -> list[Standing]:
        return [each for rivals in self.conditions.values() for each in rivals]

    def other_scores(self) -> Table:
        first = self.standings[0]
        columns = {name: ("test", name) for name in ("accuracy", "balanced-accuracy", "macro-f1")}
        columns |= {
            "auroc": ("test", "auroc"),
            "worst client": ("test", f"worst-client-{first.metric}"),
            "mean over domains": ("test", f"domain-mean-{first.metric}"),
            "deviation over domains": ("test", f"domain-std-{first.metric}"),
            "unseen domain": ("unseen", first.metric),
        }
        columns = {
            name: column
            for name, column in columns.items()
            if any(each.scores(each.stage, *column) for each in self.standings)
        }
        rows = [
            [_name(each), *(spread(each.scores(each.stage, *at)) for at in columns.values())]
            for each in self.standings
        ]
        return Table(
            "Other scores", ["method", *columns], rows, f"Last round, {first.stage}, in %."
        )

    def _record(self, standing: Standing) -> dict[str, Any]:
        target = self.target_for(standing.condition)
        rounds = standing.rounds_to(target)
        record: dict[str, Any] = {
            "condition": standing.condition,
            "method": standing.method,
            "settings": standing.settings,
            "seeds": len(standing.runs),
            "metric": standing.metric,
        }
        for stage in STAGES:
            leader, scores = self.leader(standing.condition, stage), standing.scores(stage)
            noise = None if leader is standing else within_noise(standing, leader, stage)
            verdict = {True: "within noise", False: "lower", None: ""}[noise]
            record |= _moments(stage, scores)
            record[f"{stage}_standing"] = "highest" if leader is standing and scores else verdict
        record |= _moments("best_validation", _at_best_validation(standing))
        if self.best_round:
            record |= _moments("best_test_round", standing.curves.max().dropna().tolist())
        spent = standing.cost(rounds) if rounds else (None, None)
        return record | {
            **dict(zip(("bytes", "flops"), standing.cost(), strict=True)),
            "target": target,
            "rounds_to_target": rounds,
            **dict(zip(("bytes_to_target", "flops_to_target"), spent, strict=True)),
        }


def choices_table(candidates: Sequence[Standing], chosen: Sequence[Standing]) -> Table:
    contested = {(each.condition, each.method) for each in candidates if each not in chosen}
    rows = [
        [
            (Strong if each in chosen else str)(_name(each)),
            str(len(each.runs)),
            spread(each.scores(each.stage, "validation")),
        ]
        for each in candidates
        if (each.condition, each.method) in contested
    ]
    caption = "Last-round validation scores (%). The marked settings were chosen by these alone."
    return Table("Settings chosen on validation", ["method", "seeds", "validation"], rows, caption)


def spread(scores: Sequence[float]) -> str:
    return _score_cell(_moments("", scores), "")


def _name(standing: Standing) -> str:
    return f"{standing.condition}: {standing.label}" if standing.condition else standing.label


def _at_best_validation(standing: Standing) -> list[float]:
    bests = filter(None, (run.summary["best"] for run in standing.runs))
    stages = (best["scores"].get("test", {}).get(standing.stage, {}) for best in bests)
    return [score for stage in stages if (score := stage.get(standing.metric)) is not None]


def _mean(scores: Sequence[float]) -> float | None:
    return statistics.fmean(scores) if scores else None


def _moments(key: str, scores: Sequence[float]) -> dict[str, float | None]:
    deviation = statistics.stdev(scores) if len(scores) > 1 else None
    return {f"{key}_mean": _mean(scores), f"{key}_std": deviation}


def _score_cell(record: dict[str, Any], key: str) -> str:
    mean, deviation, standing = (record.get(f"{key}_{at}") for at in ("mean", "std", "standing"))
    if mean is None:
        return "–"
    text = f"{100 * mean:.1f}" + ("" if deviation is None else f" ± {100 * deviation:.1f}")
    return Strong(text) if standing == "highest" else "≈ " * (standing == "within noise") + text


def _cost_cells(record: dict[str, Any]) -> list[str]:
    def spent(suffix: str) -> list[str]:
        return [quantity(record[f"bytes{suffix}"], "B"), quantity(record[f"flops{suffix}"], "FLOP")]

    rounds = record["rounds_to_target"]
    until = ["never", "–", "–"] if rounds is None else [str(rounds), *spent("_to_target")]
    return [*spent(""), percent(record["target"]), *until]
