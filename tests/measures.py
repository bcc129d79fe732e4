"""The layer measures on one layer's tensors."""

from fedpeel.analysis import metrics
from fedpeel.analysis.subspaces import input_subspace


def variances(features, labels):
    means, traces = metrics.moments(features, metrics.members_of(labels))
    return metrics.variance_shares(traces.tolist(), len(means))


def alignment(features, labels, weight):
    means, _ = metrics.moments(features, metrics.members_of(labels))
    return metrics.mean_cosine(means, input_subspace(weight, len(means), {}, None))


def distances(first, second):
    values = metrics.distance_values(first, second).tolist()
    return dict(zip(metrics.DISTANCES, values, strict=True))
