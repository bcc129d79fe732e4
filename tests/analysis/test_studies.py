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

from fedpeel.analysis.descent import best_epochs_accuracy
from fedpeel.analysis.embedding import affinities, tsne
from fedpeel.analysis.probes import probe_accuracies
from fedpeel.analysis.subspaces import leading_vectors
from fedpeel.randomness import seeded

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


def test_the_papers_probe_is_sgd_at_its_best_epoch():
    train, test = ((X[part].float() / 16, Y[part]) for part in (slice(200), slice(200, 400)))
    with seeded("probe"):
        found = best_epochs_accuracy(train, test)
    with seeded("probe"):
        weight, bias = (each.detach() for each in torch.nn.Linear(64, 10).parameters())
        scores = []
        for _ in range(100):
            for rows in torch.randperm(200).split(64):
                x, wanted = train[0][rows], torch.eye(10)[train[1][rows]]
                errors = ((x @ weight.T + bias).softmax(1) - wanted) / len(rows)
                weight, bias = weight - 0.01 * errors.T @ x, bias - 0.01 * errors.sum(0)
            scores.append(((test[0] @ weight.T + bias).argmax(1) == test[1]).sum() / 200)
    assert found == pytest.approx(max(scores))
