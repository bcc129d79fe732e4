"""`analysis.compare` on the batches and labels that people have."""

import copy
import doctest
import itertools
import math

import pytest
import torch
from torch import nn

from fedpeel import analysis

X = torch.randn(400, 2, generator=torch.Generator().manual_seed(0))
SIDE = (X[:, 0] > 0).long()
SPLITS = (-1.0, 0.0), (1.0, 0.0)


def linear(*rows):
    """Two layers that together multiply by this matrix."""
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, len(rows), bias=False))
    model.load_state_dict({"0.weight": torch.eye(2), "1.weight": torch.tensor(rows)})
    return model


def compared(model, batches, **options):
    return analysis.compare(copy.deepcopy(model), model, batches, **options)


def pairs(inputs, labels):
    return list(zip(inputs.split(64), labels.split(64), strict=True))


@pytest.mark.parametrize("labels", [SIDE, SIDE.float()[:, None], SIDE.bool(), 2 * SIDE - 1])
@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
def test_a_single_score_is_read_by_its_side(labels, ending):
    assert compared(linear((1.0, 0.0)).append(ending), pairs(X, labels)).accuracy["post"] == 1


@pytest.mark.parametrize("labels", [torch.eye(2)[SIDE], 0.1 + 0.8 * torch.eye(2)[SIDE]])
def test_one_hot_and_soft_labels_are_classes(labels):
    assert compared(linear(*SPLITS), pairs(X, labels)).accuracy["post"] == 1


@pytest.mark.parametrize(
    ("rows", "targets"),
    [([(1.0, 2.0)], X.sum(1)), ([(1.0, 2.0)], (9 * X[:, 0]).round()), (SPLITS, (X > 0).float())],
    ids=["regression", "counts", "several labels"],
)
def test_what_has_no_classes_has_distances_but_no_accuracy(rows, targets):
    with pytest.warns(UserWarning, match="no accuracy"):
        table = compared(linear(*rows), pairs(X, targets), attribution=True)
    assert math.isnan(table.accuracy["post"])
    assert "accuracy" not in str(table)
    assert table.frame.feature_mse.tolist() == [0]


def test_a_loader_that_is_sorted_by_class_is_sampled_throughout():
    batches = pairs(X.abs().repeat(10, 1), torch.arange(4000) // 1000 % 2)
    assert compared(linear(*SPLITS), batches).accuracy["post"] == pytest.approx(0.5, abs=0.05)


def test_an_endless_loader_is_cut_off_with_a_warning():
    with pytest.warns(UserWarning, match="shuffle it"):
        table = compared(linear(*SPLITS), itertools.cycle(pairs(X, SIDE)), samples=16)
    assert table.accuracy["post"] == 1


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = linear(*SPLITS)

    def forward(self, values, mask):
        return {"logits": self.layers(values * mask)}


def test_a_dicts_inputs_go_by_their_names_in_any_order():
    batch = {"labels": 1 - SIDE, "mask": -torch.ones_like(X), "values": X, "id": ["a"] * 400}
    assert compared(Masked(), [batch]).accuracy["post"] == 1
    with pytest.raises(ValueError, match="`labels`"):
        compared(Masked(), [{"values": X, "answers": SIDE}])


def test_the_example_in_the_docstring_prints_what_it_says():
    (example,) = doctest.DocTestFinder().find(analysis.compare, globs={})
    assert doctest.DocTestRunner().run(example) == (0, len(example.examples))
    assert example.examples


def test_the_interval_is_paired():
    """Two points are within the noise of two samples of 400, but all go one way."""
    labels = torch.where(torch.arange(400) % 3 == 0, 1 - SIDE, SIDE)
    worse = torch.where((torch.arange(400) < 12) & (labels == SIDE), 1.0, 0.0)
    inputs = torch.stack([X[:, 0], -2 * X[:, 0] * worse], 1)
    table = analysis.compare(linear((1.0, 0.0)), linear((1.0, 1.0)), pairs(inputs, labels))
    assert table.accuracy["post"] - table.accuracy["pre"] == pytest.approx(-0.02)
    assert table.interval[0] < -0.02 < table.interval[1] < 0
