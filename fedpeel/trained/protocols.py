"""Ways to tell how good a network's features are, given some labelled samples."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedpeel.analysis import descent
from fedpeel.analysis.probes import probe_accuracy
from fedpeel.errors import InputError
from fedpeel.models import linear_head
from fedpeel.models.parts import last_map
from fedpeel.randomness import seeded
from fedpeel.strategies.adaptations import Recalibrate
from fedpeel.text import counted
from fedpeel.training.batches import Batches

_BATCH, _MOMENTUM = 128, 0.9  # as in L-DAWA's code
_CIFAR_MEAN, _CIFAR_DEVIATION = 0.473, 0.25
Network = Callable[[], nn.Module]
"""Builds it anew, since a protocol may change it."""


@dataclass(frozen=True)
class Protocol:
    """By default, the analysis's probe on the head's input."""

    sgd: bool = False
    fine_tune: bool = False
    """Whether SGD trains the whole network."""
    epochs: int = descent.EPOCHS
    unpooled: bool = False
    """Whether the probe reads the last feature map."""
    unnormalised: bool = False
    """Whether pixels from 0 to 1 go in where the network learnt from standardised ones."""
    recalibrated: bool = False
    """Whether BatchNorm's statistics are first estimated anew, on the labelled samples."""

    @classmethod
    def named(cls, name: str, **others: Any) -> Self:
        # The authors freeze the network, but Lightning then puts its BatchNorm in training mode.
        own = ("sgd", "unpooled", "unnormalised", "recalibrated") if name == "l-dawa" else ()
        return cls(**dict.fromkeys(own, True), **others)

    @property
    def title(self) -> str:
        """Empty for the standard probe."""
        words = ["L-DAWA's"] * self.sgd + ["fine-tuned"] * self.fine_tune
        return ", ".join([*words, counted(self.epochs, "epoch")]) if words else ""

    def accuracies(
        self, network: Network, train: Batches, test: Batches, subsets: list[list[int]]
    ) -> Iterator[float]:
        """For each subset of the training samples."""
        adapts = self.fine_tune or self.recalibrated
        fixed = None if adapts else _read(self._reader(network, train), train, test)
        for subset in subsets:
            with seeded("probe"):
                if fixed is None:
                    order = torch.tensor(subset, device=train.labels.device)
                    found = self._adapted(network, replace(train, order=order), test)
                else:
                    (features, labels), held_out = fixed
                    chosen = features[subset], labels[subset]
                    found = self._probed(chosen, held_out, train.num_classes)
            yield found

    def _adapted(self, network: Network, train: Batches, test: Batches) -> float:
        reader, train = self._reader(network, train), replace(train, batch_size=_BATCH)
        if self.fine_tune:
            return self._fine_tuned(reader, train, test)
        Recalibrate(samples=train.samples).apply_to(reader, train)
        fitting, held_out = _read(reader, train, test)
        return self._probed(fitting, held_out, train.num_classes)

    def _reader(self, make: Network, data: Batches) -> "_Reader":
        network = make().to(data.labels.device)
        if not self.unpooled:
            return _Reader(network, linear_head(network, "A probe")[1], self)
        if (found := last_map(network, data.batch(0).inputs[:2])) is None:
            raise InputError(
                "protocol=l-dawa reads the last feature map, and this model makes none. "
                "Leave that setting out."
            )
        return _Reader(network, found.module, self)

    def _probed(
        self, train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor], classes: int
    ) -> float:
        if not self.sgd:
            return probe_accuracy(train, test)
        probe = nn.Linear(train[0].shape[1], classes).to(train[0].device)
        self._descend(probe, descent.shuffled(*train, _BATCH))
        return _accuracy(probe(test[0]), test[1])

    def _fine_tuned(self, reader: nn.Module, train: Batches, test: Batches) -> float:
        width = reader.eval()(train.batch(0).inputs[:2]).shape[1]
        model = nn.Sequential(reader, nn.Linear(width, train.num_classes).to(train.labels.device))
        self._descend(model, train.shuffled)
        return _accuracy(*_read(model, test)[0])

    def _descend(self, model: nn.Module, epoch: descent.Epoch) -> None:
        deque(descent.sgd_epochs(model, epoch, self.epochs, _MOMENTUM), 0)


class _Reader(nn.Module):
    """Gives what the probe reads: a map that `layer` makes, or else that layer's input."""

    def __init__(self, network: nn.Module, layer: nn.Module, protocol: Protocol) -> None:
        super().__init__()
        self.network, self._protocol, self._found = network, protocol, list[Tensor]()
        layer.register_forward_hook(self._keep)

    def forward(self, inputs: Tensor) -> Tensor:
        if self._protocol.unnormalised:
            inputs = 2 * (_CIFAR_MEAN + _CIFAR_DEVIATION * (inputs + 1) / 2) - 1
        self.network(inputs)
        return self._found.pop().flatten(1).float()

    def _keep(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self._found[:] = [output if self._protocol.unpooled else inputs[0]]


@torch.no_grad()
def _read(model: nn.Module, *splits: Batches) -> list[tuple[Tensor, Tensor]]:
    """The outputs and labels of each, on its device."""
    model.eval()
    pairs = ([(model(batch.inputs), batch.labels) for batch in split] for split in splits)
    return [(torch.cat([x for x, _ in each]), torch.cat([y for _, y in each])) for each in pairs]


def _accuracy(scores: Tensor, labels: Tensor) -> float:
    if not scores.isfinite().all():
        raise InputError("SGD diverged on this network's features. Try the standard probe.")
    return float((scores.argmax(1) == labels).double().mean())
