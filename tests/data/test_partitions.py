"""Dealing samples out to clients, and splitting each client's share."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import raises

from fedpeel.data import PARTITIONS, Dataset, DataSettings, deal, leaks
from fedpeel.data.saved import write_partition


def dataset(labels, domains=None, splits=None, groups=None, hashes=None):
    rows = np.arange(len(labels))
    names = [f"site{at}" for at in range(max(domains) + 1)] if domains is not None else [""]
    return Dataset(
        digest="",
        inputs=np.stack([rows, rows + 1], 1),
        pixels=False,
        labels=np.array(labels),
        domains=0 * rows if domains is None else np.array(domains),
        groups=rows if groups is None else np.array(groups),
        splits=0 * rows if splits is None else np.array(splits),
        hashes=rows if hashes is None else np.array(hashes),
        ids=[f"row:{row}" for row in rows],
        classes=[str(label) for label in range(max(labels) + 1)],
        domain_names=names,
        notes=[],
    )


def dealt(data, partition="iid", clients=None, **settings):
    return deal(data, DataSettings(**settings), PARTITIONS.build(partition), clients)


def plain(shares):
    return {name: {at: rows.tolist() for at, rows in s.items()} for name, s in shares.items()}


ROWS = np.arange(1200)
BALANCED = dataset(ROWS % 10, domains=ROWS // 400)
WITH_TEST = dataset(ROWS % 10, domains=ROWS // 400, splits=np.where(ROWS % 400 >= 300, 2, 0))
KINDS = [
    "iid",
    "domain",
    "mixed",
    "pathological",
    "dirichlet",
    {"name": "dirichlet", "alpha": 0.001},
    {"name": "dirichlet", "alpha": 0.001, "self-balancing": True},
    {"name": "pathological", "unequal": True},
]


@given(
    st.sampled_from(KINDS),
    st.sampled_from([BALANCED, WITH_TEST]),
    st.integers(5, 60),
    st.integers(0, 99),
    st.sampled_from([0, 0.2]),
)
def test_every_sample_goes_to_exactly_one_client_and_split(kind, data, clients, seed, validation):
    table = (kind if isinstance(kind, dict) else {"name": kind}) | {"seed": seed}
    shares = dealt(data, table, clients, validation=validation)
    rows = np.concatenate([rows for share in shares.values() for rows in share.values()])
    assert sorted(rows) == list(ROWS)
    assert list(shares) == sorted(shares)
    assert len(shares) == clients
    for share in shares.values():
        assert len(share["train"]) >= 2
        assert len(share["test"]) >= 1
        assert bool(len(share["validation"])) == bool(validation)


def test_a_smaller_alpha_is_more_skewed():
    def commonest(alpha):
        shares = dealt(BALANCED, {"name": "dirichlet", "alpha": alpha}, 10).values()
        return np.mean([np.bincount(s["train"] % 10).max() / len(s["train"]) for s in shares])

    assert commonest(0.05) > 0.5 > commonest(1) > 0.15 > commonest(1000)


@pytest.mark.parametrize("classes", [1, 2, 3])
def test_pathological_clients_hold_that_many_classes(classes):
    for share in dealt(WITH_TEST, {"name": "pathological", "classes": classes}, 10).values():
        assert len(set(share["train"] % 10)) == classes
        assert set(share["test"] % 10) == set(share["train"] % 10)


def test_domain_clients_hold_one_domain_each():
    assert list(dealt(WITH_TEST, "domain")) == ["site0", "site1", "site2"]
    shares = dealt(WITH_TEST, "domain", 4)
    assert list(shares) == ["site0-0", "site0-1", "site1", "site2"]
    for name, share in shares.items():
        assert set(share["train"] // 400) == set(share["test"] // 400) == {int(name[4])}


@given(st.integers(2, 6), st.integers(2, 6), st.integers(0, 9), st.booleans())
def test_mixed_clients_hold_even_stratified_parts_of_that_many_domains(total, each, more, given):
    rows, each = np.arange(total * 400), min(each, total)
    data = dataset(rows % 4, domains=rows // 400, splits=np.where(rows % 400 >= 300, 2, 0) * given)
    shares = dealt(data, {"name": "mixed", "domains": each}, -(-2 * total // each) + more)
    held = np.zeros((len(shares), total, 4), int)
    for counts, share in zip(held, shares.values(), strict=True):
        own = share["train"] if given else np.concatenate(list(share.values()))
        np.add.at(counts, (own // 400, own % 4), 1)
        assert len(set(own // 400)) == each
        assert set(share["test"] // 400) == set(own // 400)
    holders = held.any(axis=2)
    assert holders.sum(axis=0).min() >= 2
    assert np.ptp(holders.sum(axis=0)) <= 1
    for domain in range(total):
        assert np.ptp(held[holders[:, domain], domain], axis=0).max() <= 1


@given(st.sampled_from(KINDS), st.integers(0, 99), st.booleans())
def test_unlabelled_samples_are_only_trained_on_and_move_no_labelled_one(kind, seed, given):
    rows = np.arange(1800)
    labels, splits = (
        np.where(rows < 1200, rows % 10, -1),
        np.where((rows % 7 == 0) & (rows < 1200), 2, 0) * given,
    )
    table = (kind if isinstance(kind, dict) else {"name": kind}) | {"seed": seed}
    whole, part = (
        dealt(dataset(labels[:n], rows[:n] % 3, splits[:n]), table, 6, validation=0.2)
        for n in (1800, 1200)
    )
    for name, share in whole.items():
        assert np.count_nonzero(share["train"] >= 1200) == 100
        for split in ("test", "validation"):
            assert set(share[split]) == set(part[name][split])


def test_data_without_any_labels_is_dealt_by_all_partitions_that_need_none():
    data = dataset(0 * ROWS - 1, domains=ROWS // 400)
    for kind in ("iid", "domain", "mixed"):
        for share in dealt(data, kind, 3, validation=0.1).values():
            assert [len(rows) for rows in share.values()] == [400, 0, 0, 0]
    assert not any(len(share["unseen"]) for share in dealt(data, holdout="site0").values())
    for kind in ("dirichlet", "pathological"):
        with raises("partition.needs-labels", f"partition={kind}"):
            dealt(data, kind)


def test_a_site_without_a_test_split_makes_its_own_beside_one_that_has_one():
    data = dataset(ROWS % 10, domains=ROWS // 600, splits=np.where(ROWS < 100, 2, 0))
    shares = dealt(data, "domain")
    assert sorted(shares["site0"]["test"]) == list(range(100))
    assert len(shares["site1"]["test"]) == 150


@pytest.mark.parametrize(
    ("partition", "largest_class", "spread"),
    [
        ({"name": "dirichlet", "alpha": 0.1, "self-balancing": True}, 0.719, 0.576),
        ({"name": "dirichlet", "alpha": 0.5, "self-balancing": True}, 0.415, 0.281),
        ({"name": "pathological", "unequal": True}, 0.589, 0.806),
    ],
)
def test_pfllibs_splits_have_its_statistics(partition, largest_class, spread):
    """The figures are means of PFLlib's `separate_data` (200 seeds, 60,000 samples, 20 clients)."""
    labels, found = np.arange(6000) % 10, []
    for seed in range(100):
        owners = PARTITIONS.build(partition).assign_labelled(
            labels, 20, np.random.default_rng(seed)
        )
        table = np.bincount(owners * 10 + labels, minlength=200).reshape(20, 10)
        found.append((table.max(1).sum() / 6000, table.sum(1).std() / 300))
    assert np.mean(found, 0) == pytest.approx([largest_class, spread], rel=0.06)


def test_a_given_test_split_is_dealt_like_the_training_data():
    for share in dealt(WITH_TEST, {"name": "dirichlet", "alpha": 0.3}, 5).values():
        assert set(WITH_TEST.splits[share["test"]]) == {2}
        train, test = (np.bincount(share[at] % 10, minlength=10) for at in ("train", "test"))
        assert np.abs(test - train / 3).max() <= 3  # to within a sample in each domain


@given(st.lists(st.integers(4, 200), min_size=2, max_size=6), st.integers(0, 99))
def test_splits_are_stratified(sizes, seed):
    data = dataset(np.repeat(range(len(sizes)), sizes))
    (share,) = dealt(data, {"name": "iid", "seed": seed}, 1, validation=0.2).values()
    test, validation = (
        np.bincount(data.labels[share[at]], minlength=len(sizes)) for at in ("test", "validation")
    )
    assert np.abs(test - np.array(sizes) / 4).max() <= 1.5
    assert np.abs(validation - 0.2 * (sizes - test)).max() <= 1.5


def test_validation_and_caps_leave_the_test_split_as_it_was():
    before = dealt(BALANCED, "domain")["site0"]
    after = dealt(BALANCED, "domain", validation=0.2, train_samples=50)["site0"]
    assert list(before["test"]) == list(after["test"])
    assert list(np.bincount(after["train"] % 10)) == [5] * 10
    assert len(dealt(BALANCED, "domain", test_samples=30)["site0"]["test"]) == 30


def test_a_sites_split_does_not_depend_on_the_other_sites():
    alone = dataset(ROWS[:400] % 10, domains=ROWS[:400] // 400)
    assert plain(dealt(alone, "domain"))["site0"] == plain(dealt(BALANCED, "domain"))["site0"]


@given(st.sampled_from(KINDS), st.integers(0, 99))
def test_a_group_stays_with_one_client_and_in_one_split(kind, seed):
    data = dataset(ROWS // 4 % 10, domains=ROWS // 400, groups=ROWS // 4)
    table = (kind if isinstance(kind, dict) else {"name": kind}) | {"seed": seed}
    shares = dealt(data, table, 6, validation=0.2, group="patient")
    places = [set(rows // 4) for share in shares.values() for rows in share.values()]
    assert sum(map(len, places)) == 300
    assert leaks.notes_on(data, DataSettings(), shares) == []


def test_the_twins_of_given_test_samples_are_not_trained_on_unless_that_is_allowed():
    rows = np.arange(8)
    splits, groups = np.where(rows > 5, 2, 0), [0, 1, 2, 3, 4, 5, 1, 7]
    data = replace(dataset(rows % 2, splits=splits, hashes=rows % 7, groups=groups), pixels=True)
    (share,) = (shares := dealt(data, clients=1)).values()
    assert (sorted(share["train"]), sorted(share["test"])) == ([2, 3, 4, 5], [6, 7])
    assert "held out: 2 samples (such as row:0)" in leaks.notes_on(data, DataSettings(), shares)[0]
    (share,) = (shares := dealt(data, clients=1, leaks="allow")).values()
    assert len(share["train"]) == 6
    assert "too high: 2 test" in leaks.notes_on(data, DataSettings(leaks="allow"), shares)[0]


@given(st.sampled_from(KINDS), st.integers(0, 99))
def test_no_patient_and_no_copy_is_in_two_splits_even_across_sites(kind, seed):
    rng = np.random.default_rng(seed)
    groups, hashes = rng.integers(600, size=1200), np.where(ROWS % 20, ROWS, ROWS % 600)
    data = replace(dataset(ROWS % 10, ROWS // 400, groups=groups, hashes=hashes), pixels=True)
    table = (kind if isinstance(kind, dict) else {"name": kind}) | {"seed": seed}
    shares = dealt(data, table, 6, validation=0.2).values()
    splits = [np.concatenate([own[at] for own in shares]) for at in ("train", "validation", "test")]
    for column in (groups, hashes):
        held = [set(column[rows]) for rows in splits]
        assert sum(map(len, held)) == len(set().union(*held))
    assert 0.15 < len(splits[2]) / sum(map(len, splits)) < 0.4


def test_nobody_trains_on_a_held_out_domain_and_all_of_it_is_scored():
    shares = dealt(WITH_TEST, "domain", holdout="site1")
    assert list(shares) == ["site0", "site2"]
    assert sorted(np.concatenate([s["unseen"] for s in shares.values()])) == list(range(400, 800))


@pytest.mark.parametrize(
    ("partition", "clients", "code", "named"),
    [
        (
            {"name": "dirichlet", "min-samples": 200},
            10,
            "partition.too-few-samples",
            ["partition.min-samples"],
        ),
        ("iid", 1201, "partition.client-count", ["clients=1201", "1,200"]),
        ("iid", 601, "partition.too-few-samples", ["client-599, client-600"]),
        ("domain", 2, "partition.client-count", ["clients=2", "3 domains"]),
        ("mixed", 2, "partition.client-count", ["clients to 3"]),
        ({"name": "mixed", "domains": 4}, 9, "partition.impossible", ["partition.domains=4"]),
        ("pathological", 4, "partition.client-count", ["10 classes"]),
    ],
)
def test_an_impossible_partition_is_refused_at_once(partition, clients, code, named):
    with raises(code, *named):
        dealt(BALANCED, partition, clients)


def test_a_saved_partition_loads_as_it_was():
    shares = dealt(BALANCED, "dirichlet", 7, validation=0.1, train_samples=60)
    write_partition(Path("split.json"), BALANCED, shares)
    assert plain(dealt(BALANCED, {"name": "saved", "file": "split.json"})) == plain(shares)
    with raises("partition.unwritable", "split.json", "exists"):
        write_partition(Path("split.json"), BALANCED, shares)


@pytest.mark.parametrize(
    ("content", "code", "named"),
    [
        (
            {"clients": {"a": {"train": ["row:1", "row:2"], "test": ["row:1"]}}},
            "partition.bad-file",
            ["'row:1'", "twice"],
        ),
        (
            {"clients": {"a": {"train": ["row:1", 5]}}},
            "partition.bad-file",
            ["sample 5", "'row:0'"],
        ),
        ({"clients": {"a": {"tarin": []}}}, "partition.bad-file", ["`tarin` of a"]),
        ([1, 2], "partition.bad-file", ["split.json"]),
    ],
)
def test_a_faulty_partition_file_is_refused(content, code, named):
    Path("split.json").write_text(json.dumps(content))
    with raises(code, *named):
        dealt(BALANCED, {"name": "saved", "file": "split.json"})
