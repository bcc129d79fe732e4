"""Cox's partial likelihood and the c-index, against transcriptions of their definitions."""

import math
import tracemalloc

import numpy as np
import pytest
import torch

from fedpeel.tasks import scores
from fedpeel.tasks.batch import Batch
from fedpeel.tasks.survival import Survival, cox_loss, partial_likelihood
from fedpeel.training.tracing import Trace

TASK = Survival()


def cohort(size, seed=0, grain=4, strata=3):
    """Return risks, times, events and strata. A coarse `grain` ties many risks and times."""
    rng = np.random.default_rng(seed)
    risks = np.round(grain * rng.normal(size=size)) / grain
    times = np.floor(grain * rng.exponential(np.exp(-risks)))
    columns = risks, times, rng.random(size) < 0.6, rng.integers(strata, size=size)
    return [*map(torch.from_numpy, columns)]


def efron(risks, times, events, strata):
    total = 0 * risks.sum()
    for stratum, time in set(zip(strata[events].tolist(), times[events].tolist(), strict=True)):
        at_risk = (strata == stratum) & (times >= time)
        tied = at_risk & (times == time) & events
        for k in range(count := int(tied.sum())):
            total = total + (risks[at_risk].exp().sum() - k / count * risks[tied].exp().sum()).log()
        total = total - risks[tied].sum()
    return total


def harrell(risks, times, events):
    """Return the score of each pair."""
    return [
        (np.sign(risk - other_risk) + 1) / 2
        for risk, time in zip(risks[events].tolist(), times[events].tolist(), strict=True)
        for other_risk, other, had in zip(
            *(at.tolist() for at in (risks, times, events)), strict=True
        )
        if other > time or (other == time and not had)
    ]


def batch_of(times, events):
    labels = torch.stack([times, events], 1).float()
    return Batch(torch.empty(len(times), 0), labels, torch.zeros(len(times), dtype=torch.int64))


def sums(*sites):
    return scores.added(TASK.statistics(site[0][:, None], batch_of(*site[1:3])) for site in sites)


def index(*sites):
    return TASK.metrics(sums(*sites))["c-index"]


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 70])
@pytest.mark.parametrize("grain", [1, 1000])
def test_the_loss_and_its_derivatives_are_efrons(size, grain):
    risks, *rest = cohort(size, size, grain)
    for order in ("jacobian", "hessian"):
        derive = getattr(torch.autograd.functional, order)
        ours, wanted = (
            derive(lambda r, f=f: f(r, *rest), risks) for f in (partial_likelihood, efron)
        )
        torch.testing.assert_close(ours, wanted)
    torch.testing.assert_close(partial_likelihood(risks[:, None], *rest), efron(risks, *rest))


def test_three_samples_with_a_tie_give_the_likelihood_worked_by_hand():
    risks, events = torch.tensor([1.0, 2, 3]).log(), torch.tensor([1.0, 1, 0])
    found = partial_likelihood(risks, torch.ones(3), events, torch.zeros(3))
    assert float(found) == pytest.approx(-math.log(1 / 6 * 2 / 4.5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_risks_far_apart_keep_the_loss_and_its_gradient_exact(dtype):
    risks, times, events, strata = cohort(60)
    shifted = (risks + 900 * (strata - 1)).to(dtype)  # a stratum's offset cancels
    found = partial_likelihood(shifted, times, events, strata)
    assert found.dtype == dtype
    assert float(found) == pytest.approx(float(efron(risks, times, events, strata)), rel=1e-4)
    wide = (1000 * risks).to(dtype).requires_grad_()
    partial_likelihood(wide, times, events, strata).backward()
    assert wide.grad.isfinite().all()


@pytest.mark.parametrize("size", [0, 1, 9])
def test_a_batch_without_events_has_no_loss_and_no_gradient(size):
    output = torch.randn(size, 1, requires_grad=True)
    loss = cox_loss(output, batch_of(torch.arange(size) // 2, torch.zeros(size)))
    loss.backward()
    assert (loss.item(), output.grad.count_nonzero()) == (0, 0)


def test_a_batchs_loss_is_the_mean_over_its_events_within_each_domain():
    risks, times, events, strata = cohort(40)
    loss = cox_loss(risks[:, None], batch_of(times, events)._replace(domains=strata))
    torch.testing.assert_close(loss, efron(risks, times, events, strata) / events.sum())


def test_nothing_in_the_loss_keeps_a_graph_from_replaying_it():
    risks, times, events, _ = cohort(12)
    output, batch = risks[:, None].requires_grad_(), batch_of(times, events)
    with Trace(torch.device("cpu")) as trace:
        cox_loss(output, batch).backward()
    assert trace.obstacle == ""


@pytest.mark.parametrize("grain", [1, 4, 1000])
def test_the_c_index_is_harrells_over_the_pairs_within_each_site(grain):
    sites = [cohort(size, size, grain)[:3] for size in (1, 7, 33, 90)]
    assert index(sites[-1]) == pytest.approx(np.mean(harrell(*sites[-1])))
    assert index(*sites) == pytest.approx(np.mean([at for own in sites for at in harrell(*own)]))


@pytest.mark.parametrize(
    ("times", "events"), [([1, 2], [0, 0]), ([1, 2], [0, 1]), ([3, 3], [1, 1])]
)
def test_samples_without_a_pair_have_no_c_index(times, events):
    total = sums((torch.tensor([1.0, 2.0]), torch.tensor(times), torch.tensor(events)))
    assert (TASK.metrics(total), TASK.intervals(total)) == ({"c-index": None}, {})


def test_the_c_index_takes_memory_in_proportion_to_the_samples():
    site = cohort(20_000, grain=1000)
    tracemalloc.start()
    index(site)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500 * 20_000


def test_the_interval_is_that_of_a_bootstrap_within_each_site():
    rng, sites = np.random.default_rng(0), [cohort(size, size) for size in (60, 150, 90)]
    sites[0][0] *= -1  # the sites' own indices differ, which adds no variance

    def resampled(site):
        rows = rng.integers(len(site[0]), size=len(site[0]))
        return [column[rows] for column in site]

    wanted = np.quantile([index(*map(resampled, sites)) for _ in range(600)], [0.025, 0.975])
    assert TASK.intervals(sums(*sites))["c-index"] == pytest.approx(wanted, abs=0.006)


def test_a_perfect_ranking_of_few_events_has_a_wide_interval():
    times = torch.arange(20.0)
    low, high = TASK.intervals(sums((-times, times, times < 3)))["c-index"]
    assert low < 0.5
    assert high == 1


def test_the_samples_scores_are_the_jackknifes_pseudo_values():
    site = cohort(150)[:3]
    found = TASK.sample_scores(site[0][:, None], batch_of(*site[1:]).labels)
    without = torch.tensor([index([at[torch.arange(150) != i] for at in site]) for i in range(150)])
    assert float(found.mean()) == pytest.approx(index(site))
    assert found.tolist() == pytest.approx((150 * index(site) - 149 * without).tolist(), abs=0.05)
