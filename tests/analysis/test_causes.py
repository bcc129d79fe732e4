"""Paired intervals, and naming a cause only when the samples single one out."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedpeel.analysis import causes
from fedpeel.analysis.attribution import Restorations
from fedpeel.analysis.paired import Discordant


def test_the_interval_is_that_of_a_published_example():
    """Fagerland, Lydersen and Laake (2014): 21 children before and after a transplantation."""
    assert Discordant(1, 7, 21).interval() == pytest.approx((-0.508, -0.013), abs=5e-4)


@pytest.mark.parametrize(("size", "gain", "loss"), [(30, 0.05, 0.2), (500, 0.01, 0.01)])
def test_the_interval_covers_the_truth_95_times_in_100(size, gain, loss):
    draws = np.random.default_rng(0).multinomial(size, [gain, loss, 1 - gain - loss], 4000)
    intervals = np.array([Discordant(a, b, size).interval() for a, b, _ in draws])
    assert (
        0.94 < np.mean((intervals[:, 0] <= gain - loss) & (gain - loss <= intervals[:, 1])) < 0.98
    )


@given(st.integers(0, 50), st.integers(0, 50), st.integers(1, 50))
def test_swapping_the_models_mirrors_the_interval(gained, lost, alike):
    low, high = Discordant(gained, lost, gained + lost + alike).interval()
    assert -1 <= low < high <= 1
    assert Discordant(lost, gained, gained + lost + alike).interval() == (-high, -low)


def restorations(blocks, lost=100, inside=(), rows=slice(None)):
    """Of 400 samples the first are lost, and each block recovers a range of them."""
    names = [("part", "nothing"), ("part", "everything"), *(("block", name) for name in blocks)]
    right = (torch.arange(400) >= lost).repeat(len(names), 1)
    for row, recovered in zip(right[1:], [range(lost), *blocks.values()], strict=True):
        row[list(recovered)] = True
    table = right[:, rows].long()
    return Restorations(names, (table @ table.T).tolist(), table.shape[1], list(inside))


def named(found):
    return [found.names[at][1] for at in causes.largest(found)]


@pytest.mark.parametrize(
    ("blocks", "lost", "expected"),
    [
        ({"a": range(20), "b": range(20, 90)}, 100, ["b"]),
        ({"a": range(45), "b": range(45, 95)}, 100, ["b", "a"]),
        ({"a": range(25), "b": range(25, 50)}, 100, []),
        ({"a": range(3), "b": range(0)}, 3, []),
    ],
    ids=["apart", "level", "spread thin", "no loss"],
)
def test_one_cause_is_named_only_when_it_stands_apart(blocks, lost, expected):
    assert named(restorations(blocks, lost)) == expected


def test_of_two_that_recover_the_same_the_one_inside_the_other_is_named():
    blocks = {"whole": range(81), "its part": range(80)}
    assert named(restorations(blocks, inside=[(3, 2)])) == ["its part"]


def test_the_clients_counts_add_up_to_those_of_all_their_samples():
    blocks = {"a": range(20), "b": range(10, 90)}
    first = restorations({"only here": range(5)} | blocks, rows=slice(0, 40))
    second = restorations(blocks, rows=slice(40, None))
    assert causes.pooled([first, second]) == restorations(blocks)
