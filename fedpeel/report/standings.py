"""Runs grouped into the rows of a comparison, with each method's settings chosen on validation."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedpeel.report import views
from fedpeel.runs.reader import Run

_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Entry:
    run: Run
    method: str
    settings: str = ""
    """The swept settings that are the method's to choose, such as `lr=0.1`."""
    condition: str = ""
    """The swept settings that change the problem, such as `partition.alpha=0.1`."""


@dataclass(frozen=True)
class Standing:
    """One method with one choice of settings, over its seeds."""

    condition: str
    method: str
    settings: str
    runs: Sequence[Run]
    metric: str
    stage: str

    @property
    def label(self) -> str:
        return f"{self.method} ({self.settings})" if self.settings else self.method

    def scores(self, stage: str, split: str = "test", metric: str = "") -> list[float]:
        """The last round's, for each seed that has one."""
        values = (run.score(metric or self.metric, stage, split) for run in self.runs)
        return [value for value in values if value is not None]

    @cached_property
    def curves(self) -> pd.DataFrame:
        """Round × run: the test score."""
        curves = [views.pooled(run, self.metric).reindex(columns=[self.stage]) for run in self.runs]
        return pd.concat(curves, axis=1, ignore_index=True).sort_index()

    def cost(self, rounds: float = np.inf) -> tuple[float, float]:
        """Bytes both ways and FLOPs up to a round, as means over the seeds."""
        spent = pd.concat([run.clients[run.clients["round"] <= rounds] for run in self.runs])
        sums = spent[["bytes_up", "bytes_down", "flops"]].astype(float).sum() / len(self.runs)
        return sums.bytes_up + sums.bytes_down, sums.flops

    def rounds_to(self, target: float) -> int | None:
        """The first round in which the mean over seeds reaches the target."""
        mean = self.curves.ffill().mean(axis=1)
        return next((int(round) for round in mean.index[mean >= target - 1e-12]), None)


def group(entries: Iterable[Entry], metric: str, stage: str) -> list[Standing]:
    runs: dict[tuple[str, str, str], list[Run]] = defaultdict(list)
    for entry in entries:
        runs[entry.condition, entry.method, entry.settings].append(entry.run)
    return [Standing(*key, runs[key], metric, stage) for key in runs]


def choose(standings: Sequence[Standing]) -> list[Standing]:
    """For each method and condition, the settings with the best mean validation score.

    No test score is looked at. Settings that lost a seed to a failure come last, the first of
    equals wins, and without validation scores nothing is chosen, so all stay.
    """
    rivals: dict[tuple[str, str], list[Standing]] = defaultdict(list)
    for standing in standings:
        rivals[standing.condition, standing.method].append(standing)

    def merit(standing: Standing) -> tuple[int, float]:
        scores = standing.scores(standing.stage, "validation")
        return len(scores), statistics.fmean(scores or [0])

    chosen: list[Standing] = []
    for candidates in rivals.values():
        best = max(candidates, key=merit)
        chosen += [best] if merit(best)[0] else candidates
    return chosen


def within_noise(first: Standing, second: Standing, stage: str) -> bool | None:
    """By a two-sided t-test over the seeds, paired where both ran the same. None: too few."""
    from scipy import stats

    ours, theirs = np.array(first.scores(stage)), np.array(second.scores(stage))
    if min(len(ours), len(theirs)) < 2:
        return None
    seeds = [[run.settings.get("seed") for run in each.runs] for each in (first, second)]
    paired = seeds[0] == seeds[1] and len(ours) == len(theirs) == len(seeds[0])
    if max(map(np.ptp, [ours - theirs] if paired else [ours, theirs])) < 1e-12:
        return bool(abs(ours.mean() - theirs.mean()) < 1e-12)  # the seeds show no noise at all
    test = (
        stats.ttest_rel(ours, theirs) if paired else stats.ttest_ind(ours, theirs, equal_var=False)
    )
    return bool(test.pvalue >= _SIGNIFICANCE)
