"""What each kind of target says of a model's outputs, and a new kind as one class."""

import numpy as np
import pytest
import torch
from files import loaded, patients, saved
from kit import raises

from fedpeel.data import DataSettings, Preparation, deal, load_like, open_cached
from fedpeel.data.partitions import IID
from fedpeel.tasks import TASKS
from fedpeel.tasks.targets import Numbers, base, target_spec

OUTPUTS = torch.tensor([[0.0, 2.0], [1.0, -1.0]])


@pytest.mark.parametrize(
    ("task", "output", "target"),
    [
        ("supervised", (3,), ()),
        ("simclr", (3,), ()),
        ("regression", (3,), (3,)),
        ("multilabel", (3,), (3,)),
        ("segmentation", (3, 8, 6), (8, 6)),
    ],
)
def test_a_tasks_spec_gives_the_shapes_of_outputs_and_targets(task, output, target):
    spec = TASKS.build(task).target_spec
    assert (spec.output_shape(3, (1, 8, 6)), spec.target_shape(3, (1, 8, 6))) == (output, target)
    assert f"each of the 3 {spec.output_noun}" in spec.describe_output(3)


@pytest.mark.parametrize(
    ("kind", "predicted", "served"),
    [
        ("class", ["7", "0"], OUTPUTS.softmax(1)),
        ("numbers", [[0, 2], [1, -1]], OUTPUTS),
        ("labels", [["7"], ["0"]], OUTPUTS.sigmoid()),
        ("mask", [7, 0], OUTPUTS.softmax(1)),
    ],
)
def test_outputs_become_predictions_in_the_datas_own_terms(kind, predicted, served):
    spec = target_spec(kind)
    assert spec.predicted(OUTPUTS, ["0", "7"]) == predicted
    assert spec.served(OUTPUTS).equal(served)


def test_an_unknown_kind_is_refused():
    with raises("task.unknown-target", "number", "`numbers`"):
        target_spec("number")


def test_a_new_kind_is_read_dealt_cached_and_reloaded_with_one_class(monkeypatch):
    monkeypatch.setattr(base, "_KINDS", dict(base._KINDS))

    class Durations(Numbers):
        kind = "durations"
        continuous = False
        timed = True

        def strata(self, classes):
            return ["censored", "event"]

        def stratify(self, values):
            return values[:, 1].astype(np.int64)

    table = patients().rename(columns={"label": "event"}).assign(time=np.arange(60) * 1.5)
    name, rows = saved(table), np.arange(60)
    data = open_cached(loaded(name, "durations").digest)
    assert [column.name for column in data.layout.columns] == ["age", "weight"]
    assert (data.strata, data.labels.tolist()) == (["censored", "event"], table.event.tolist())
    shares = deal(data, DataSettings(), IID(), 3)
    assert [data.labels[np.concatenate([*own.values()])].sum() for own in shares.values()] == [
        10
    ] * 3
    data = data.fitted_to(shares)
    assert data.targets_of(rows).tolist() == table[["time", "event"]].to_numpy().tolist()
    stored = Preparation.model_validate_json(data.preparation.model_dump_json())
    again = load_like(DataSettings(name=name), stored, data.classes)
    assert np.array_equal(again.targets_of(rows), data.targets_of(rows))
