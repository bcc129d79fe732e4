"""Features as points on a page."""

import torch
from torch import Tensor

_FEWEST = 5


def tsne(features: Tensor) -> Tensor:
    """Two coordinates for each sample, within −1 and 1. Equal features give equal pictures."""
    from sklearn.manifold import TSNE
    from threadpoolctl import threadpool_limits

    features = features.cpu().float()
    if len(features) < _FEWEST or features.shape[1] < 2 or not (features != features[0]).any():
        return torch.zeros(0, 2)
    method = TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=500, random_state=0)
    with threadpool_limits(1):
        points = torch.from_numpy(method.fit_transform(features.numpy()))
    points = points - (points.amax(0) + points.amin(0)) / 2
    return points / points.abs().max().clamp(min=1e-12)
