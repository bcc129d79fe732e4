"""The loss landscape around a run's last global model."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fedpeel.errors import InputError
from fedpeel.randomness import seeded, stream
from fedpeel.runs.attachments import Landscape
from fedpeel.trained.saved import SavedRun

_MOST_ROUNDS = 32
_MARGIN = 0.25


@torch.no_grad()
def landscape(
    saved: SavedRun, points: int, samples: int, progress: Callable[[int, int], None]
) -> Landscape:
    """Compute the training loss on a grid of `points` × `points` models, each on `samples` samples.

    The grid's plane passes through the last global model. Its axes are the two principal directions
    of the earlier global models' differences from that one. This follows section 7 of Li et al.,
    2018, "Visualizing the Loss Landscape of Neural Nets".
    """
    last = saved.manifest.kept()
    history = {int(at): name for at, name in saved.manifest.history.items() if int(at) < last.round}
    if len(history) < 2:
        raise InputError(
            "A landscape needs the global models of two earlier rounds, and this run kept "
            f"{len(history)}. Repeat it with history=1, and a strategy that has a global model.",
            code="analysis.no-history",
        )
    network = saved.network()
    parameters = {name: each for name, each in network.named_parameters() if each.requires_grad}
    rounds = sorted(history)[:: math.ceil(len(history) / _MOST_ROUNDS)]

    def vector(stored: str) -> Tensor:
        weights = saved.folder.server.load(stored)
        return torch.cat([weights[name].flatten() for name in parameters])

    centre = vector(last.weights)
    gaps = torch.stack([vector(history[round]) - centre for round in rounds])
    energies, mixtures = torch.linalg.eigh((gaps @ gaps.T).double())
    if not energies[-2] > 1e-12 * energies[-1]:
        raise InputError(
            "The global model has not moved in two directions, so there is no plane to draw. "
            "Check that the run trains the layers that it shares.",
            code="analysis.no-plane",
        )
    directions = nn.functional.normalize(mixtures[:, [-1, -2]].T.float() @ gaps)
    path = torch.cat([gaps @ directions.T, torch.zeros(1, 2)])
    across, down = (_around(coordinates, points) for coordinates in path.T)
    loss_of, count = _loss(saved, network, samples)
    values = []
    for done, (y, x) in enumerate((y, x) for y in down for x in across):
        progress(done, points**2)
        moved = centre + x * directions[0] + y * directions[1]
        nn.utils.vector_to_parameters(moved, parameters.values())
        values.append(loss_of())
    first, second = (energies[[-1, -2]] / energies.sum()).tolist()
    return Landscape(
        across=across,
        down=down,
        loss=np.reshape(values, (points, points)).tolist(),
        rounds=[*rounds, last.round],
        path=path.tolist(),
        explained=(first, second),
        samples=count,
    )


def _around(coordinates: Tensor, points: int) -> list[float]:
    low, high = float(coordinates.min()), float(coordinates.max())
    margin = _MARGIN * (high - low)
    return torch.linspace(low - margin, high + margin, points).tolist()


def _loss(saved: SavedRun, network: nn.Module, samples: int) -> tuple[Callable[[], float], int]:
    """Return a function that gives the network's current loss, and its number of samples."""
    runtime = saved.site
    rows = np.concatenate([share["train"] for share in runtime.shares.values()])
    data = runtime.batches_of(stream("landscape").permutation(rows)[:samples])
    objective = saved.experiment.task.objective(data)
    for layer in network.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.train()  # its running statistics fit only the model at the centre

    def loss() -> float:
        with seeded("landscape"):  # the same random views at every point
            sums = (float(objective(network, batch)[1]) * len(batch.labels) for batch in data)
            return sum(sums) / data.samples

    return loss, data.samples
