"""Computes a task's scores and the user's own, from a client's outputs to the final numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fedpeel.config import code
from fedpeel.errors import InputError, located
from fedpeel.metrics import Metric
from fedpeel.tasks import Task, binary, intervals, scores
from fedpeel.tasks.batch import Batch, Samples
from fedpeel.tasks.intervals import MOMENTS, Interval
from fedpeel.tasks.regression import Regression
from fedpeel.trees import Tensors, Tree

_OWN = "own metric"
NOISY_RIGHT = "noisy right answers"
"""The one statistic that a site sends under differential privacy, beside `samples`."""
EFFECT = "samples times design effect"
"""The statistic that says by how much the variances exceed those of independent samples. Only sums
that have it get intervals."""


@dataclass(frozen=True)
class Scoring:
    """A task's scores, together with the run's headline metric."""

    task: Task
    headline: Metric
    function: str | None = None
    """The reference to the user's metric function, if that gives the headline."""
    first_is_event: bool = False
    """Whether the event is the first of two classes, and not the second."""
    threshold: float = 0.5
    """The probability from which the event is predicted."""
    is_brief: bool = False
    """Whether it leaves out the Brier score, the scores at the threshold, and all details."""

    @property
    def event(self) -> int:
        """The index of the event among two classes."""
        return 0 if self.first_is_event else 1

    @property
    def known(self) -> list[Metric]:
        """The scores for which it is known whether higher or lower is better."""
        names = dict.fromkeys([self.headline, *self.task.metric_names])
        return [self.headline if name == self.headline else Metric(name) for name in names]

    def by_domain(self, outputs: Tensor, data: Samples, chosen: Tensor | None = None) -> Tree:
        """Return each domain's statistics, packed for sending and keyed by the domain's index.

        With `chosen`, only the samples for which it is true count.
        """
        statistics = self.task.statistics
        if data.target and data.target.means:
            if type(self.task) is Regression:
                statistics = partial(self.task.statistics_around, data.target.means)
            outputs = data.target.restored(outputs.cpu().double())
            labels = data.target.restored(data.labels.cpu().double())
            data = replace(data, labels=labels, domains=data.domains.cpu())
        statistics = partial(self._with_decisions, statistics)
        sums = scores.by_domain(statistics, outputs, data, self.task.compares_samples, chosen)
        for domain in sums if self.function else ():
            rows = _rows_of(domain, data, chosen)
            labels = data.labels.cpu()[rows]
            own = self._own(
                outputs.cpu()[rows], labels if labels.is_floating_point() else labels.long()
            )
            sums[domain][_OWN] = scores.packed(own)
        return sums

    def in_detail(
        self,
        outputs: Tensor,
        data: Samples,
        units: Tensor,
        strata: Tensor,
        chosen: Tensor | None = None,
    ) -> Tree:
        """Return `by_domain` with what intervals need too. `units` has each sample's patient."""
        sums = self.by_domain(outputs, data, chosen)
        values = self.task.sample_values(outputs, data.labels)
        for domain, own in sums.items():
            rows = _rows_of(domain, data, chosen)
            effect = design_effect(units[rows], strata[rows]) * int(rows.sum())
            own[EFFECT] = scores.packed(torch.tensor(effect, dtype=torch.float64))
            if "histogram" in own:
                own[intervals.STEPS] = scores.packed(torch.tensor(0))
            if values is not None:
                own[MOMENTS] = scores.packed(intervals.moments(values[rows]))
        return sums

    def metrics(self, total: Tensors) -> dict[str, float | None]:
        """Return all scores by name, from statistics that are summed over clients."""
        if NOISY_RIGHT in total:
            return {"accuracy": float(total[NOISY_RIGHT].double() / total["samples"])}
        found = self.task.metrics(self._for_task(total))
        for name, (right, count) in self._at_threshold(total).items():
            found.setdefault(name, right / count if count else None)
        if _OWN not in total:
            return found
        weighted, count = total[_OWN].tolist()
        found.pop(self.headline, None)
        return {str(self.headline): weighted / count if count else None} | found

    def intervals(self, total: Tensors) -> dict[str, Interval]:
        """Return the scores' 95% intervals, which allow for patients with several samples."""
        if EFFECT not in total:
            return {}
        values = self.metrics(total)
        if self.task.compares_samples:  # its sums do not grow in step with the samples
            stretch = math.sqrt(float(total[EFFECT] / total["samples"]))
            found = {
                name: _stretched(ends, float(value), stretch)
                for name, ends in self.task.intervals(self._for_task(total)).items()
                if (value := values.get(name)) is not None
            }
        else:
            total = effective(total)
            shares = self._at_threshold(total)
            found = {name: intervals.of_count(*pair) for name, pair in shares.items() if pair[1]}
            found |= self.task.intervals(self._for_task(total))
        if _OWN in total:
            found.pop(self.headline, None)
        # A subclass may give an inherited name to another score, which the interval then misses.
        return {
            name: (float(found[name][0]), float(found[name][1]))
            for name, value in values.items()
            if name in found and value is not None
            if found[name][0] - 1e-9 <= value <= found[name][1] + 1e-9
        }

    def _for_task(self, total: Tensors) -> Tensors:
        """Return the task's own sums. Of two classes' histograms, the event's comes second."""
        if self.first_is_event and "histogram" in total:
            total = total | {"histogram": total["histogram"].flip(0)}
        return {name: total[name] for name in total if name not in (_OWN, EFFECT, binary.DECISIONS)}

    def _at_threshold(self, total: Tensors) -> dict[str, tuple[float, float]]:
        if binary.DECISIONS not in total:
            return {}
        return binary.shares(total[binary.DECISIONS], self.event)

    def _with_decisions(
        self, statistics: Callable[[Tensor, Batch], Tensors], output: Tensor, batch: Batch
    ) -> Tensors:
        found = statistics(output, batch)
        if self.is_brief:
            found.pop(scores.BRIER, None)
        elif scores.BRIER in found and output.shape[1] == 2:
            counts = binary.decisions(output, batch.labels, self.event, self.threshold)
            found[binary.DECISIONS] = counts
        return found

    def _own(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the user's metric summed over the samples where it is defined, and their count."""
        try:
            given = code.load(str(self.function))(outputs, labels)
            values = torch.as_tensor(math.nan if given is None else given).double()
        except Exception as error:
            raise InputError(
                f"metric={self.function} failed: {located(error)}", code="task.metric-failed"
            ) from None
        if values.numel() not in (1, len(labels)):
            raise InputError(
                f"metric={self.function} must return one number, or one for each sample, but its "
                f"result has the shape {tuple(values.shape)}.",
                code="task.metric-failed",
            )
        values = values.flatten().expand(len(labels))
        defined = values[values.isfinite()]
        return torch.tensor([float(defined.sum()), len(defined)], dtype=torch.float64)


def design_effect(units: Tensor, strata: Tensor) -> float:
    """Return the factor by which variances grow if all samples of a patient are alike.

    It is Kish's: the mean over samples of their patient's number of samples. Scores such as
    sensitivity weigh the classes otherwise, so it is also taken within classes.
    """
    _, places, counts = units.unique(return_inverse=True, return_counts=True)
    sizes, classes = counts[places].double(), strata.unique(return_inverse=True)[1]
    within = classes.bincount(sizes) / classes.bincount()
    return max(float(sizes.mean()), float(within.max() if len(within) <= 2 else within.mean()))


def effective(total: Tensors) -> Tensors:
    """Return the sums of as many independent samples as these are worth."""
    share = float(total["samples"] / total[EFFECT])
    return {name: values.double() * share for name, values in total.items()}


def _rows_of(domain: str, data: Samples, chosen: Tensor | None) -> Tensor:
    rows = data.domains.cpu() == int(domain)
    return rows if chosen is None else rows & chosen


def _stretched(ends: Interval, value: float, factor: float) -> Interval:
    """Return an interval that is wider by a factor. One between 0 and 1 stays there."""
    low, high = (value + factor * (end - value) for end in ends)
    return (max(low, 0.0), min(high, 1.0)) if ends[0] >= 0 and ends[1] <= 1 else (low, high)
