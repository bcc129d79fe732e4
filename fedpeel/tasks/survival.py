"""The survival task, and Cox's partial likelihood."""

import torch
from torch import Tensor, nn

from fedpeel.config import Reference
from fedpeel.tasks import concordance
from fedpeel.tasks.base import Objective
from fedpeel.tasks.batch import Batch, Samples
from fedpeel.tasks.labelled import Labelled
from fedpeel.trees import Tensors


class Survival(Labelled):
    """Predict who has an event first, from times of which some are censored.

    The model's one output is the log relative risk. Each domain has its own baseline hazard, so
    the loss and the c-index compare only samples of the same client and domain.
    """

    loss: Reference = "cox"
    """The loss: `cox`, or your function of (output, labels), whose labels are (time, event)."""

    target = "survival"
    metric_names = ("c-index",)
    compares_samples = True
    _losses = ("cox",)

    def objective(self, data: Samples) -> Objective:
        if self.loss not in self._losses:
            return super().objective(data)

        def run(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
            output = model(batch.inputs)
            return output, cox_loss(output, batch)

        return run

    def statistics(self, output: Tensor, batch: Batch) -> Tensors:
        times, events = batch.labels.cpu().numpy().T
        pairs = concordance.pairs_of(output[:, 0].cpu().double().numpy(), times, events)
        return concordance.statistics(pairs, events)

    def metrics(self, total: Tensors) -> dict[str, float | None]:
        return {"c-index": concordance.index(total)}

    def intervals(self, total: Tensors) -> dict[str, tuple[float, float]]:
        found = concordance.interval(total)
        return {"c-index": found} if found else {}

    def sample_scores(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each sample's pseudo-value: the c-index, plus n times the sample's influence."""
        times, events = labels.cpu().numpy().T
        pairs = concordance.pairs_of(outputs[:, 0].cpu().double().numpy(), times, events)
        index, influences = concordance.influences(pairs)
        return torch.from_numpy(index + len(pairs) * influences)


def cox_loss(output: Tensor, batch: Batch) -> Tensor:
    """Return a batch's negative log partial likelihood for each event, or 0 without events."""
    times, events = batch.labels.unbind(1)
    risks = output.to(torch.promote_types(output.dtype, torch.float32))
    return partial_likelihood(risks, times, events, batch.domains) / events.sum().clamp(min=1)


def partial_likelihood(risks: Tensor, times: Tensor, events: Tensor, strata: Tensor) -> Tensor:
    """Return Cox's negative log partial likelihood with Efron's ties, summed over the events.

    Of d events at one time, the k-th (from 0) adds log(R − k/d · D) less its risk. R is the sum of
    exp(risk) over the samples of its stratum that last at least as long, and D over the d events.
    It takes O(n log n), and no shape depends on the values, so a CUDA graph can replay it.

    Args:
        risks: Each sample's log relative risk, with the shape n or n × 1.
        times: The time of each sample's event or censoring.
        events: 1 or True for an event, and 0 or False for a censored sample.
        strata: The index of each sample's stratum, which has a baseline hazard of its own.

    Returns:
        One number, in the dtype of `risks`. Without events it is 0, and so is its gradient.
    """
    order = _latest_first(times, events, strata)
    risks, events = risks.reshape(len(order))[order], events[order] > 0
    times, strata = times[order], strata[order]
    places = torch.arange(len(order), device=order.device)
    stratum_start, _ = _runs(strata)
    start, end = _runs(strata, times, events)
    running = _running_logsumexp(risks, places - stratum_start)
    at_risk = running[end - 1]
    # The log of (R − D) / R. Mixing it with 1 gives (R − k/d · D) / R without a subtraction.
    surviving = (running[start - 1] - at_risk).masked_fill(start == stratum_start, -torch.inf)
    gone = (places - start).to(risks.dtype) / (end - start)
    terms = at_risk - risks + (1 - gone + gone * surviving.exp()).log()
    return terms.masked_fill(~events, 0).sum()


def _latest_first(times: Tensor, events: Tensor, strata: Tensor) -> Tensor:
    """Return the order by stratum and then by falling time, with the censored first in a tie."""
    order = events.int().argsort(stable=True)
    order = order[times[order].argsort(stable=True, descending=True)]
    return order[strata[order].argsort(stable=True)]


def _runs(*columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return for each row where its run of equal rows starts, and where the next run does."""
    numbers = torch.stack([column != column.roll(1) for column in columns]).any(0).cumsum(0)
    return torch.searchsorted(numbers, numbers), torch.searchsorted(numbers, numbers, right=True)


def _running_logsumexp(values: Tensor, before: Tensor) -> Tensor:
    """Return the logsumexp of each value and of so many `before` it, by doubling the reach."""
    for power in range(max(0, len(values) - 1).bit_length()):
        reach = 2**power
        values = torch.where(before >= reach, values.logaddexp(values.roll(reach)), values)
    return values
