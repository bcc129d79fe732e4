import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from measures import alignment, distances, variances
from scipy.linalg import subspace_angles
from torch import nn

from fedpeel.analysis.features import FeatureTap
from fedpeel.analysis.layers import layer_statistics


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_variances_are_the_traces_of_the_papers_covariances():
    labels = torch.arange(30) % 3
    z = (random(30, 5) + labels[:, None]).double().numpy()
    means = [z[labels == c].mean(0) for c in range(3)]
    within = sum(np.outer(z[i] - means[i % 3], z[i] - means[i % 3]) for i in range(30)) / 30
    between = sum(np.outer(m - z.mean(0), m - z.mean(0)) for m in means) / 3
    total = sum(np.outer(row - z.mean(0), row - z.mean(0)) for row in z) / 30
    assert variances(torch.tensor(z), labels) == pytest.approx(
        {
            "within_variance": np.trace(within) / np.trace(total),
            "between_variance": np.trace(between) / np.trace(total),
            "total_variance": np.trace(total),
        }
    )


@given(st.lists(st.integers(0, 9), min_size=3, max_size=40).filter(lambda y: len(set(y)) > 1))
def test_within_variance_is_right_for_unbalanced_and_missing_classes(labels):
    labels, z = torch.tensor(labels), random(len(labels), 4).double()
    within = sum(((z[labels == c] - z[labels == c].mean(0)) ** 2).sum() for c in labels.unique())
    expected = (within / ((z - z.mean(0)) ** 2).sum()).item()
    assert variances(z, labels)["within_variance"] == pytest.approx(expected, abs=1e-9)


def test_one_sample_a_class_has_exactly_no_within_class_variance():
    assert variances(random(3, 50), torch.tensor([4, 0, 2]))["within_variance"] == 0


def test_variances_are_undefined_for_one_class_and_for_constant_features():
    for z, labels in ((random(4, 2), [1, 1, 1, 1]), (torch.ones(4, 2), [0, 0, 1, 1])):
        values = variances(z, torch.tensor(labels))
        assert values["within_variance"] is values["between_variance"] is None


@pytest.mark.parametrize("shape", [(20, 12), (6, 12), (2, 12), (7, 12, 3, 3)])
def test_alignment_is_the_mean_cosine_of_the_principal_angles(shape):
    labels, weight = torch.arange(40) % 4, random(*shape, seed=1)
    z = random(40, 12 * (4 if len(shape) == 4 else 1))
    means = torch.stack([z[labels == c].mean(0) for c in range(4)])
    # A column for each class and position, and for each filter and tap.
    columns = torch.stack([at for mean in means for at in mean.view(12, -1).T], 1)
    filters = torch.stack([at for each in weight for at in each.view(12, -1).T], 1)
    rank = min(4, filters.shape[1])
    bases = [np.linalg.svd(matrix.double().numpy())[0][:, :rank] for matrix in (columns, filters)]
    expected = np.cos(subspace_angles(*bases)).mean()
    assert alignment(z, labels, weight) == pytest.approx(expected, abs=1e-4)


def test_alignment_is_one_along_the_means_zero_across_them_and_undefined_when_trivial():
    z, labels = torch.eye(4)[:2], torch.tensor([0, 1])
    assert alignment(z, labels, torch.eye(4)[:2]) == pytest.approx(1)
    assert alignment(z, labels, torch.eye(4)[2:]) == pytest.approx(0)
    assert alignment(torch.eye(2), labels, random(5, 2)) is None
    assert alignment(z, labels, torch.zeros(3, 4)) is None


def test_distances_on_a_worked_example():
    pre, post = torch.tensor([[3.0, 0], [0, 0], [1, 0]]), torch.tensor([[3.0, 4], [0, 0], [0, 0]])
    assert distances(pre, post) == pytest.approx(
        {"normalized_l1": 2 / 6, "mse": 17 / 6, "l1": 5 / 6, "cosine_distance": (0.4 + 0 + 1) / 3}
    )


@given(st.integers(0, 1000))
def test_equal_features_are_exactly_zero_apart(seed):
    z = random(5, 7, seed=seed).relu()
    assert set(distances(z, z.clone()).values()) == {0}


class Tangled(nn.Module):
    """Declares its layers in another order than it calls them."""

    def __init__(self):
        super().__init__()
        self.head, self.never = nn.Linear(4, 2), nn.Linear(4, 4)
        self.twice = nn.Conv2d(4, 4, 1, groups=2)
        self.first = nn.Conv2d(1, 4, 1)

    def forward(self, x):
        x = self.first(x)
        x += self.twice(self.twice(x))
        return self.head(x.mean((2, 3)))


@torch.no_grad()
def test_the_tap_pools_inputs_in_execution_order_and_stops_at_its_limit():
    model, x = Tangled(), random(10, 1, 4, 4)
    with FeatureTap(model, samples=6) as tap:
        for batch in x.split(4):
            model(batch)
    model(x)
    features = tap.features()
    assert list(features) == ["twice", "head"]
    quarters = model.first(x[:6]).view(6, 4, 2, 2, 2, 2).mean((3, 5))
    torch.testing.assert_close(features["twice"], quarters.flatten(1))
    values = layer_statistics(model, features, torch.arange(6) % 2)
    assert values["twice"]["alignment"] is None  # grouped
    assert 0 < values["head"]["alignment"] < 1
