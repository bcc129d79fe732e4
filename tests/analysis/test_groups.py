"""An interval counts patients, and not their rows."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedpeel.analysis import causes
from fedpeel.analysis.attribution import Restorations

NAMES = [("plain", "post"), ("plain", "pre")]


def estimate(values, groups):
    halves = zip(values.chunk(2, 1), groups.chunk(2), strict=True)
    clients = [Restorations.of(dict(zip(NAMES, own, strict=True)), (), at) for own, at in halves]
    found = causes.pooled(clients)
    change = found.contrast(NAMES[1:], NAMES[:1])
    assert found.between(0, 1).interval() == pytest.approx(change[1:])
    return change


@given(st.integers(0, 999), st.integers(2, 25), st.booleans())
def test_copying_each_patients_row_hardly_changes_the_interval(seed, copies, right_or_wrong):
    values = torch.from_numpy(np.random.default_rng(seed).random((2, 80)))
    values, patients = values > 0.5 if right_or_wrong else values, torch.arange(80)
    once = estimate(values, patients)
    often = estimate(values.repeat_interleave(copies, 1), patients.repeat_interleave(copies))
    assert often.value == pytest.approx(once.value)
    assert often.high - often.low == pytest.approx(once.high - once.low, rel=0.06)


def test_the_interval_covers_the_true_change_although_a_patients_rows_are_alike():
    rng, covered = np.random.default_rng(0), 0
    patients = torch.arange(60).repeat_interleave(8)
    for _ in range(300):
        chances = rng.beta(0.5, 0.5, (2, 60))[:, patients]
        found = estimate(torch.from_numpy(rng.random(chances.shape) < chances), patients)
        covered += found.low <= 0 <= found.high
    assert 0.92 < covered / 300 < 0.99
