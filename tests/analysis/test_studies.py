"""t-SNE, probes and subspaces, beside scikit-learn's and NumPy's."""

import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles
from scipy.spatial.distance import squareform
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import TSNE, trustworthiness
from sklearn.manifold._t_sne import _joint_probabilities

from fedpeel.analysis.embedding import affinities, tsne
from fedpeel.analysis.probes import probe_accuracies
from fedpeel.analysis.subspaces import leading_vectors

X, Y = (torch.tensor(each[:400]) for each in load_digits(return_X_y=True))


def test_tsnes_affinities_are_scikit_learns():
    squares = torch.cdist(X[:60], X[:60]).square().numpy()
    expected = squareform(_joint_probabilities(squares, 20, verbose=0))
    assert affinities(X[:60], 20).numpy() == pytest.approx(expected, abs=1e-5)


def test_tsne_keeps_neighbours_as_well_as_scikit_learns():
    theirs = TSNE(max_iter=500, random_state=0).fit_transform(X[:200].numpy())
    ours = tsne(X[:200])
    assert trustworthiness(X[:200], ours) > trustworthiness(X[:200], theirs) - 0.005
    assert ours.equal(tsne(X[:200]))
    assert ours.abs().max() == 1


@pytest.mark.parametrize(
    "features",
    [X[:5], X[:2].repeat(60, 1), torch.arange(9.0).outer(torch.ones(3)), X[:50] * 1e20],
    ids=["few", "repeated", "on a line", "huge"],
)
def test_tsne_places_every_sample_of_odd_features(features):
    points = tsne(features)
    assert points.shape == (len(features), 2)
    assert points.isfinite().all()


def test_each_probe_of_a_batch_scores_as_scikit_learns_does_alone():
    noise = torch.randn(400, 20, generator=torch.Generator().manual_seed(0))
    features = [X[:, 8:28] + noise, X[:, 10:15] + noise[:, :5], X[:, 30:50] + 5 * noise, noise]
    features = [each.float() for each in features]
    found = probe_accuracies([(each[:200], each[200:]) for each in features], Y[:200], Y[200:])
    for each, accuracy in zip(features, found, strict=True):
        standard = (each - each[:200].mean(0)) / each[:200].std(0, correction=0)
        alone = LogisticRegression(tol=1e-6, max_iter=999).fit(standard[:200], Y[:200])
        assert accuracy == pytest.approx(alone.score(standard[200:], Y[200:]), abs=0.011)


@pytest.mark.parametrize("shape", [(700, 300), (300, 700), (40, 20)])
def test_leading_vectors_span_what_a_full_svds_do(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = np.linalg.svd(matrix.double().numpy())[0][:, :10]
    assert subspace_angles(leading_vectors(matrix, 10).numpy(), expected).max() < 2e-3
    assert leading_vectors(matrix[:, :3] @ matrix[:3], 10).shape == (shape[0], 3)
