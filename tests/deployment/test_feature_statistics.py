"""Methods that send statistics of their features, at sites that round their counts."""

import pytest
from sites import NAMES, Guarded, hook_of
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("app")
UNSIZED = {"data.size": None}


def rounding_sites():
    data = dict.fromkeys(NAMES, "fedpeel.testing.toys:pictures")
    return Guarded(data, **{name: {"min_count": 7} for name in NAMES})


def test_feddbes_global_mean_is_a_true_mean_although_the_sizes_are_rounded():
    sites = rounding_sites()
    assert set(sites.run_on("run", strategy="feddbe", **UNSIZED).clients.status) == {"ok"}
    trained = [(down, up) for down, up in sites.exchanges if hook_of(down.header) == "train"]
    means = [up.payload["mean"] for down, up in trained if down.header.round == 1]
    assert_close(trained[-1][0].payload["global_mean"], sum(means) / len(NAMES))


def test_pfedfdas_updates_hold_only_rounded_sizes():
    sites = rounding_sites()
    assert set(sites.run_on("run", strategy="pfedfda", **UNSIZED).clients.status) == {"ok"}
    updates = [up.payload for down, up in sites.exchanges if hook_of(down.header) == "train"]
    assert len(updates) == 2 * len(NAMES)
    for update in updates:
        assert not (update["counts"] % 7).any()
        assert update["covariance"].diagonal().min() == pytest.approx(1, abs=0.1)
