"""Labelling separately made runs by their saved settings, in which every key is written out."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from kit import raises

from fedpeel.comparison.labels import entries_for
from fedpeel.experiment import Experiment


def saved(settings, status="finished"):
    table = Experiment.from_flat(settings).as_table()
    return SimpleNamespace(path=Path("folder"), settings=table, summary={"status": status})


@pytest.mark.parametrize(
    ("first", "second", "conditions"),
    [
        ({}, {"dp.epsilon": 8}, ["", "dp.epsilon=8.0"]),
        ({}, {"dp.epsilon": 8, "dp.clip": 2}, ["", "dp.epsilon=8.0 dp.clip=2.0"]),
        ({}, {"compression": "int8"}, ["compression=none", "compression=int8"]),
        (
            {"partition": "iid"},
            {"partition": "dirichlet", "partition.alpha": 0.1},
            ["partition=iid", "partition=dirichlet partition.alpha=0.1"],
        ),
        (
            {"partition": "dirichlet"},
            {"partition": "dirichlet", "partition.self-balancing": True},
            ["partition.self-balancing=False", "partition.self-balancing=True"],
        ),
        ({"seed": 1}, {"analysis.studies": ["probes"], "analysis.probe": "sgd"}, ["", ""]),
    ],
    ids=["dp", "dp's clip", "codec", "another partition", "one partition", "analysis"],
)
def test_a_condition_names_only_settings_that_are_in_effect_and_differ(first, second, conditions):
    assert [each.condition for each in entries_for([saved(first), saved(second)])] == conditions


def test_a_methods_own_settings_are_compared_only_within_that_method():
    runs = [{}, *({"strategy": "fedprox", "strategy.mu": mu} for mu in (0.1, 1))]
    labels = [(each.method, each.settings) for each in entries_for(list(map(saved, runs)))]
    assert labels == [("fedavg", ""), ("fedprox", "mu=0.1"), ("fedprox", "mu=1.0")]


def test_a_repeated_or_unfinished_run_is_refused():
    with raises("comparison.duplicate-run", "folder"):
        entries_for([saved({}), saved({"workers": 2})])
    with raises("comparison.unfinished-run", "fedpeel resume folder"):
        entries_for([saved({}), saved({"seed": 1}, "running")])
