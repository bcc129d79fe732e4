"""The tables of a comparison."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fedpeel.metrics import Metric
from fedpeel.report import views
from fedpeel.report.largest_class import largest_class_score
from fedpeel.report.standings import Difference, Standing, difference, within_noise
from fedpeel.report.table import Strong, Table
from fedpeel.runs.results import STAGES
from fedpeel.text import quantity

_SCORE_COLUMNS = {stage: stage for stage in STAGES} | {
    "best_validation": "at the best validation round",
    "best_test_round": "best round on test (optimistic)",
}
LARGEST_CLASS = "each client's largest class"


@dataclass(frozen=True)
class Leaderboard:
    standings: Sequence[Standing]
    target: float | None = None
    best_round: bool = False

    @property
    def conditions(self) -> dict[str, list[Standing]]:
        names = dict.fromkeys(standing.condition for standing in self.standings)
        return {name: [each for each in self.standings if each.condition == name] for name in names}

    @property
    def metric(self) -> Metric:
        return self.standings[0].metric

    def target_for(self, condition: str) -> float:
        """Unless one is given, the weakest method's last score. A share is cut to a whole point."""
        means = [_mean(each.scores(each.stage)) for each in self.conditions[condition]]
        known, sign = [mean for mean in means if mean is not None], self.metric.sign
        weakest = min(known, key=lambda mean: sign * mean, default=0)
        if self.metric.is_share:
            weakest = sign * math.floor(round(100 * sign * weakest, 6)) / 100
        return weakest if self.target is None else self.target

    def leader(self, condition: str, stage: str) -> Standing:
        return max(self.conditions[condition], key=lambda each: each.merit(stage))

    def largest_class(self, condition: str) -> list[float]:
        """For each seed. A method that pools the data has one client, so another's runs serve."""
        runs = [run for each in self.conditions[condition] for run in each.runs]
        runs.sort(key=views.tested_clients)
        by_seed = {run.settings.get("seed"): run for run in runs}
        scores = (largest_class_score(run, self.standings[0].metric) for run in by_seed.values())
        return [score for score in scores if score is not None]

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        """A row of numbers for each standing, as table.csv holds them."""
        baselines = {
            at: _moments("largest_class", self.largest_class(at)) for at in self.conditions
        }
        return [self._record(each) | baselines[each.condition] for each in self.in_order()]

    def scores(self) -> Table:
        first, metric = self.standings[0], self.metric
        columns = {
            key: title
            for key, title in _SCORE_COLUMNS.items()
            if any(record.get(f"{key}_mean") is not None for record in self.records)
        }
        caption = (
            f"Test {metric.label} in the last round, mean ± standard deviation over seeds. The "
            f"{metric.best} is marked, and ≈ marks a score within the seeds' noise of it (t-test, "
            "5%, paired by seed)."
        )
        if columns.keys() - set(STAGES):
            caption += f" The scores of other rounds are {first.stage}."
        if any(record["seeds"] < 2 for record in self.records):
            caption += " With one seed the noise is unknown."
        if "pre" not in columns:
            caption += " Pre is left out, since not all clients trained in the last round."
        gaps = any(record["difference_low"] is not None for record in self.records)
        header = [*columns.values(), *[f"{first.stage} − {metric.best} (95% interval)"] * gaps]
        cells = [
            [
                str(record["seeds"]),
                *(score_cell(record, key) for key in columns),
                *[_gap_cell(record)] * gaps,
            ]
            for record in self.records
        ]
        table = self._table("Results", ["seeds", *header], cells, caption)
        rows, names = [], table.text_columns
        for condition in self.conditions:
            rows += [row for row in table.rows if names == 1 or row[0] == condition]
            if scores := self.largest_class(condition):
                own = [spread(scores, metric) if key == first.stage else "–" for key in columns]
                rows.append(
                    [
                        *[condition] * (names - 1),
                        LARGEST_CLASS,
                        str(len(scores)),
                        *own,
                        *["–"] * gaps,
                    ]
                )
        return replace(table, rows=rows)

    def costs(self) -> Table:
        first = self.standings[0]
        header = [
            "up",
            "down",
            "training",
            "target",
            "rounds to it",
            "up to it",
            "down to it",
            "training to it",
        ]
        caption = (
            "Cost in all, and until the mean over seeds first reaches the target "
            f"{first.stage} {first.metric}. Up is from the clients, and down to them."
        )
        if any(len(each.curves) < len(views.coverage(each.runs[0])) for each in self.standings):
            caption += " Only rounds that scored all clients count: see evaluate.all-clients."
        return self._table("Cost", header, list(map(_cost_cells, self.records)), caption)

    def _table(self, title: str, header: list[str], cells: list[list[str]], caption: str) -> Table:
        names = ["condition"] * any(self.conditions) + ["method"]
        rows = [
            [*[each.condition] * any(self.conditions), each.label, *row]
            for each, row in zip(self.in_order(), cells, strict=True)
        ]
        return Table(title, [*names, *header], rows, caption, text_columns=len(names))

    def in_order(self) -> list[Standing]:
        return [each for rivals in self.conditions.values() for each in rivals]

    def other_scores(self) -> Table:
        first = self.standings[0]
        columns = {name: ("test", name) for name in views.metric_names(first.runs[0])}
        columns |= {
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
            [
                _name(each),
                *(spread(each.scores(each.stage, *at), Metric(at[1])) for at in columns.values()),
                spread(_changes(each), self.metric),
            ]
            for each in self.standings
        ]
        caption = (
            f"Last round, {first.stage}, with shares in %. Post − pre is on the clients that "
            "trained in it."
        )
        return Table("Other scores", ["method", *columns, "post − pre"], rows, caption)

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
            verdict = {True: "within noise", False: _worse(standing.metric), None: ""}[noise]
            record |= _moments(stage, scores)
            record[f"{stage}_standing"] = (
                self.metric.best if leader is standing and scores else verdict
            )
        record |= _moments("best_validation", _at_best_validation(standing))
        if self.best_round:
            best = standing.curves.agg("min" if self.metric.lower_is_better else "max")
            record |= _moments("best_test_round", best.dropna().tolist())
        leader = self.leader(standing.condition, standing.stage)
        gap = None if leader is standing else difference(standing, leader, standing.stage)
        costs = {"": standing.cost(), "_to_target": standing.cost(rounds) if rounds else None}
        for suffix, cost in costs.items():
            record[f"bytes{suffix}"] = cost and cost.bytes_up + cost.bytes_down
            record[f"flops{suffix}"] = cost and cost.flops
            record |= {"target": target, "rounds_to_target": rounds}
        for suffix, cost in costs.items():  # after the others, whose places readers may rely on
            record[f"bytes_up{suffix}"] = cost and cost.bytes_up
            record[f"bytes_down{suffix}"] = cost and cost.bytes_down
        return record | {f"difference_{at}": gap and getattr(gap, at) for at in Difference._fields}


def choices_table(candidates: Sequence[Standing], chosen: Sequence[Standing]) -> Table:
    contested = {(each.condition, each.method) for each in candidates if each not in chosen}
    rows = [
        [
            (Strong if each in chosen else str)(_name(each)),
            str(len(each.runs)),
            spread(each.scores(each.stage, "validation"), each.metric),
        ]
        for each in candidates
        if (each.condition, each.method) in contested
    ]
    caption = (
        f"Last-round validation {candidates[0].metric.label}. The marked settings were chosen by "
        "these alone."
    )
    return Table("Settings chosen on validation", ["method", "seeds", "validation"], rows, caption)


def spread(scores: Sequence[float], metric: Metric) -> str:
    return score_cell(_moments("", scores) | {"metric": metric}, "")


def _worse(metric: Metric) -> str:
    return "higher" if metric.lower_is_better else "lower"


def _name(standing: Standing) -> str:
    return f"{standing.condition}: {standing.label}" if standing.condition else standing.label


def _at_best_validation(standing: Standing) -> list[float]:
    bests = filter(None, (run.summary["best"] for run in standing.runs))
    stages = (best["scores"].get("test", {}).get(standing.stage, {}) for best in bests)
    return [score for stage in stages if (score := stage.get(standing.metric)) is not None]


def _changes(standing: Standing) -> list[float]:
    pairs = (views.last_pair(run, standing.metric) for run in standing.runs)
    return [post - pre for pre, post in pairs if pre is not None and post is not None]


def _mean(scores: Sequence[float]) -> float | None:
    return statistics.fmean(scores) if scores else None


def _moments(key: str, scores: Sequence[float]) -> dict[str, float | None]:
    deviation = statistics.stdev(scores) if len(scores) > 1 else None
    return {f"{key}_mean": _mean(scores), f"{key}_std": deviation}


def score_cell(record: dict[str, Any], key: str) -> str:
    mean, deviation, standing = (record.get(f"{key}_{at}") for at in ("mean", "std", "standing"))
    if mean is None:
        return "–"
    metric: Metric = record["metric"]
    text = " ± ".join(metric.number(each) for each in (mean, deviation) if each is not None)
    return Strong(text) if standing == metric.best else "≈ " * (standing == "within noise") + text


def _gap_cell(record: dict[str, Any]) -> str:
    gap = [record[f"difference_{at}"] for at in Difference._fields]
    cells = (record["metric"].number(each, "+") for each in gap)
    return "–" if None in gap else "{} ({} to {})".format(*cells)


def _cost_cells(record: dict[str, Any]) -> list[str]:
    def spent(suffix: str) -> list[str]:
        units = {"bytes_up": "B", "bytes_down": "B", "flops": "FLOP"}
        return [quantity(record[name + suffix], unit) for name, unit in units.items()]

    rounds = record["rounds_to_target"]
    until = ["never", *"–––"] if rounds is None else [str(rounds), *spent("_to_target")]
    return [*spent(""), record["metric"].text(record["target"]), *until]
