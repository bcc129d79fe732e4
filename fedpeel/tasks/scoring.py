"""Computes a task's scores and the user's own, from a client's outputs to the final numbers."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fedpeel.config import code
from fedpeel.errors import InputError, located
from fedpeel.metrics import Metric
from fedpeel.tasks import Task, scores
from fedpeel.tasks.batch import Samples
from fedpeel.tasks.regression import Regression
from fedpeel.trees import Tensors, Tree

_OWN = "own metric"
NOISY_RIGHT = "noisy right answers"
"""The one statistic that a site sends under differential privacy, beside `samples`."""


@dataclass(frozen=True)
class Scoring:
    """A task's scores, together with the run's headline metric."""

    task: Task
    headline: Metric
    function: str | None = None
    """The reference to the user's metric function, if that gives the headline."""
    first_is_event: bool = False
    """Whether AUPRC is that of the first of two classes, and not of the second."""

    @property
    def known(self) -> list[Metric]:
        """The scores for which it is known whether higher or lower is better."""
        names = dict.fromkeys([self.headline, *self.task.metric_names])
        return [self.headline if name == self.headline else Metric(name) for name in names]

    def by_domain(self, outputs: Tensor, data: Samples) -> Tree:
        """Return each domain's statistics, packed for sending and keyed by the domain's index."""
        statistics = self.task.statistics
        if data.target and data.target.means:
            if type(self.task) is Regression:
                statistics = partial(self.task.statistics_around, data.target.means)
            outputs = data.target.restored(outputs.cpu().double())
            labels = data.target.restored(data.labels.cpu().double())
            data = replace(data, labels=labels, domains=data.domains.cpu())
        sums = scores.by_domain(statistics, outputs, data, self.task.compares_samples)
        for domain in sums if self.function else ():
            rows = data.domains == int(domain)
            labels = data.labels[rows].cpu()
            own = self._own(
                outputs[rows].cpu(), labels if labels.is_floating_point() else labels.long()
            )
            sums[domain][_OWN] = scores.packed(own)
        return sums

    def metrics(self, total: Tensors) -> dict[str, float | None]:
        """Return all scores by name, from statistics that are summed over clients."""
        if NOISY_RIGHT in total:
            return {"accuracy": float(total[NOISY_RIGHT].double() / total["samples"])}
        if self.first_is_event and "histogram" in total:
            total = total | {"histogram": total["histogram"].flip(0)}
        found = self.task.metrics({name: total[name] for name in total if name != _OWN})
        if _OWN not in total:
            return found
        weighted, count = total[_OWN].tolist()
        return {str(self.headline): weighted / count if count else None} | found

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
