"""The split of a loss into causes, on a problem in which each cause can be planted by itself."""

import copy
import math
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from fedpeel.analysis import causes, decomposition
from fedpeel.analysis.attribution import Restorations
from fedpeel.analysis.decomposition import FEATURES, HEAD, PRIOR, STATISTICS
from fedpeel.analysis.prior import ClassPrior

EVEN, SKEWED = torch.full([4], 0.25), torch.tensor([0.8, 0.1, 0.05, 0.05])


def drawn(shares, size=3000):
    labels = torch.multinomial(shares, size, replacement=True)
    return 1.6 * torch.eye(4, 6)[labels] + torch.randn(size, 6), labels


@pytest.fixture(scope="module")
def trained():
    """A model that was trained on even class shares."""
    torch.manual_seed(0)
    layers = OrderedDict()
    for name in ("first", "second"):
        layers |= {name: nn.Linear(6, 6), f"{name}_norm": nn.BatchNorm1d(6, momentum=1.0)}
    model, (x, y) = nn.Sequential(layers | {"head": nn.Linear(6, 4)}), drawn(EVEN)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(100):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def turned(layer):
    layer.weight.copy_(layer.weight.roll(1, 1))


FAULTS = {
    STATISTICS: lambda model: model.first_norm.running_mean.add_(2 * torch.randn(6)),
    HEAD: lambda model: model.head.bias[0].add_(2.5),
    "first": lambda model: turned(model.first),
    "second": lambda model: turned(model.second),
}


def split(trained, faults, shares=EVEN):
    """The pre model is the best for the client's shares, and the post model has the faults."""
    torch.manual_seed(1)
    (x, y), (inputs, labels) = drawn(shares), drawn(shares)
    pre, post = copy.deepcopy(trained), copy.deepcopy(trained)
    pre.head.bias += shares.log()
    for fault in faults:
        FAULTS[fault](post)

    def recalibrate():
        post.train()(x)
        post.eval()

    before, prior = copy.deepcopy(post.state_dict()), ClassPrior(y.bincount().float(), EVEN)
    logits = decomposition.predictions(
        post, pre.state_dict(), lambda: post(inputs), prior, recalibrate
    )
    assert_close(post.state_dict(), before, rtol=0, atol=0)
    found = Restorations.of({name: each.argmax(1) == labels for name, each in logits.items()})
    first, second = ((each(inputs).argmax(1) == labels).double().mean() for each in (pre, post))
    assert decomposition.whole(found).value == pytest.approx(float(first - second))
    return found


@pytest.mark.parametrize(
    ("faults", "shares", "cause"),
    [
        ([], SKEWED, PRIOR),
        ([STATISTICS], EVEN, STATISTICS),
        ([HEAD], EVEN, HEAD),
        (["first"], EVEN, FEATURES),
        (["second"], EVEN, FEATURES),
    ],
)
def test_a_planted_cause_gets_the_loss(trained, faults, shares, cause):
    found = split(trained, faults, shares)
    parts, loss = decomposition.parts(found), decomposition.whole(found)
    assert loss.low > 0.08
    assert parts[cause].value == pytest.approx(loss.value, rel=0.15)
    if cause == FEATURES:
        blocks = decomposition.feature_parts(found)
        assert blocks[faults[0]].value == pytest.approx(loss.value, rel=0.15)


def test_two_planted_causes_are_both_found_and_no_other(trained):
    parts = decomposition.parts(split(trained, [STATISTICS, HEAD]))
    assert {cause for cause in parts if parts[cause].low > 0} == {STATISTICS, HEAD}


def test_without_a_fault_nothing_is_found(trained):
    assert {part.value for part in decomposition.parts(split(trained, [])).values()} == {0}


def at_random(rng, blocks, size, chances=0.5):
    names = [(kind, stage) for kind in ("plain", "prior") for stage in ("post", "pre")]
    names += [("both", "nothing"), *(("block", name) for name in blocks)]
    names += [("both", "extractor"), ("both", "everything")]
    right = torch.from_numpy(rng.random((size, len(names))) < chances)
    return Restorations.of(dict(zip(names, right.T, strict=True)))


@given(st.integers(0, 999), st.lists(st.sampled_from(["a", "ab", "abc"]), min_size=1, max_size=3))
def test_the_parts_add_up_whatever_the_clients_answer(seed, models):
    rng = np.random.default_rng(seed)
    found = causes.pooled([at_random(rng, blocks, rng.integers(1, 30)) for blocks in models])
    parts, blocks = decomposition.parts(found), decomposition.feature_parts(found)
    assert sum(at.value for at in parts.values()) == pytest.approx(decomposition.whole(found).value)
    assert sum(at.value for at in blocks.values()) == pytest.approx(parts[FEATURES].value)


def test_the_interval_of_a_part_covers_the_truth_95_times_in_100():
    rng, chances = np.random.default_rng(0), np.array([0.5, 0.9, 0.8, 0.92, 0.8, 0.9, 0.9])
    truth = (0.9 - 0.5) - (0.92 - 0.8)
    found = [decomposition.parts(at_random(rng, "", 200, chances))[PRIOR] for _ in range(1500)]
    assert 0.93 < np.mean([each.low <= truth <= each.high for each in found]) < 0.97


@pytest.mark.parametrize(
    ("counts", "added"),
    [([6, 3, 0], 1), ([5, 2, 3], 8.3 / 0.7), ([3, 3, 4], 1e9), ([2, 2, 4], 1e9)],
    ids=["far off", "somewhat off", "off by chance", "equal"],
)
def test_the_offsets_of_worked_examples(counts, added):
    """χ² / (classes − 1) = (samples + added) / (1 + added), which is 1.7 in the second."""
    pooled = [0.25, 0.25, 0.5]
    shares = [(n + added * q) / (sum(counts) + added) for n, q in zip(counts, pooled, strict=True)]
    expected = [math.log(p / q) for p, q in zip(shares, pooled, strict=True)]
    found = ClassPrior(torch.tensor(counts).float(), torch.tensor(pooled)).offsets
    assert found.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("learned", [0, 0.4, 1])
def test_only_the_share_of_the_prior_that_a_model_lacks_is_added(learned):
    torch.manual_seed(0)
    inputs, labels = drawn(SKEWED, 20_000)
    prior, likelihoods = ClassPrior(labels.bincount().float(), EVEN), 1.6 * inputs[:, :4]
    corrected = prior.corrected(likelihoods + learned * prior.offsets)
    assert_close(corrected, likelihoods + prior.offsets, atol=0.05, rtol=0)
