"""DP-SGD (Abadi et al., 2016): Poisson samples, clipped gradients, and noise in every step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedpeel.accounting import Mechanism
from fedpeel.cipher import derived, keystream
from fedpeel.config import code
from fedpeel.data.source import Rows
from fedpeel.errors import InputError
from fedpeel.randomness import seeded
from fedpeel.tasks.batch import Batch
from fedpeel.tasks.labelled import Labelled
from fedpeel.text import listed
from fedpeel.training.augmentation import augmented
from fedpeel.training.batches import Batches
from fedpeel.training.eager import Fit
from fedpeel.training.flops import FlopMeter
from fedpeel.training.loops import Loops
from fedpeel.training.noise import GaussianNoise
from fedpeel.training.optimizers import Groups
from fedpeel.training.recipe import Recipe
from fedpeel.trees import Tree


class Patients(NamedTuple):
    """The groups of a client's training rows."""

    of_rows: Rows
    stated: int
    """Their number as the server knows it. The true number must not affect a step."""


@dataclass(frozen=True)
class NoisyGradients:
    recipe: Recipe
    model: nn.Module
    data: Batches
    patients: Patients | None = None

    def fit(
        self,
        loops: Loops,
        groups: Groups,
        mechanism: Mechanism,
        secret: bytes,
        run_hooks: Callable[[int], Tensor],
        trees: Callable[[], list[Tree]],
    ) -> None:
        """Take the mechanism's steps. `run_hooks` gets each one's index once `grad` is noisy.

        Batches, dropout and noise follow from `secret`, and not from the run's seed. Whoever knew
        them would know which samples a step has.
        """
        data, device = replace(self.data, meter=None), self.data.labels.device
        parameters = [each for group in groups.values() for each in group]
        clip, on_gpu = self.recipe.dp.clip, loops.stream is not None
        units = self.patients.stated if self.patients else data.samples
        expected = units if mechanism.rate == 1 else self.recipe.batch_size
        if self.patients:
            drawn = _one_row_of_each(secret, self.patients.of_rows, mechanism)
        else:
            drawn = _poisson_batches(derived(secret, "batches"), data.samples, mechanism)
        # A graph has one size, so a GPU pads the batches to a few. Padding gets the weight 0.
        padded = [_padded(each, self.recipe.batch_size) for each in drawn] if on_gpu else drawn
        sizes = list(map(len, padded))
        orders = torch.from_numpy(np.concatenate(padded)).to(device).split(sizes)
        values = [each.numel() for each in parameters]
        noise = GaussianNoise(derived(secret, "noise"), device, sum(values) * mechanism.steps)
        draw = {
            "samples": torch.zeros((), device=device),
            "expected": torch.full((), float(expected), device=device),
            "noise": torch.zeros(sum(values), dtype=torch.float64, device=device),
        }

        def finish(index: int) -> Tensor:
            for parameter, own in zip(parameters, draw["noise"].split(values), strict=True):
                total = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = total.to_dense().add_(own.view(total.shape)).div_(draw["expected"])
            with gradients.paused():
                return run_hooks(index)

        def backward(batch: Batch, index: int) -> Tensor:
            counts = torch.arange(len(batch.labels), device=device) < draw["samples"]
            gradients.add(batch, counts)
            return finish(index)

        fit = Fit({"model": self.model}, groups, data, sizes, backward, trees, on_gpu, draw)
        with self._clipping() as gradients:
            if self.data.meter:  # of the expected samples, since the drawn ones are secret
                flops = self._flops(gradients.add)
                self.data.meter.add(round(flops * expected * mechanism.steps))
            with loops.running(fit) as loop:
                for index, order in enumerate(orders):
                    draw["samples"].fill_(len(drawn[index]))
                    noise.fill(draw["noise"], mechanism.noise * clip)
                    with seeded(secret.hex(), index):
                        if len(order):
                            batch = replace(data, order=order, batch_size=len(order))
                            loop.epoch(batch, backward, index)
                        else:
                            finish(index)
                            loop.descend()

    def check_buffers(self, batch: Batch) -> None:
        """Refuse a model in which the samples change a buffer, since that would get no noise."""
        before = {name: each.clone() for name, each in self.model.named_buffers()}
        self._losses()(batch)
        now = dict(self.model.named_buffers())
        if changed := [name for name in before if not now[name].equal(before[name])]:
            raise InputError(
                f"Under DP-SGD the samples would change {listed(changed, 4)} without noise. Choose "
                "another model, `freeze` those layers, or use dp.level=client.",
                code="privacy.unsupported-model",
            )

    def clips_fast(self, batch: Batch) -> bool:
        """Return whether Opacus' norms are those of the samples' own gradients.

        They are not if the model mixes the samples of a batch, uses a layer twice or a layer's
        weights outside it, or has layers that Opacus does not know.
        """
        from fedpeel.training.per_sample import watching

        trained = {name: at for name, at in self.model.named_parameters() if at.requires_grad}
        try:
            with watching(self.model, self.recipe.dp.clip) as gradients:
                losses = self._losses()(batch)
                norms = gradients.norms(losses)
                with gradients.paused():
                    true = [_gradients(loss, trained) for loss in losses]
            found = torch.stack([norms[trained[name]] for name in true[0]])
        except Exception:  # Opacus fails in many ways, and a missing norm is a KeyError
            return False
        wanted = torch.tensor([[float(own[name].norm()) for own in true] for name in true[0]])
        atol = 1e-4 * float(wanted.max())
        return found.shape == wanted.shape and found.to(wanted).allclose(wanted, 1e-2, atol)

    @contextmanager
    def _clipping(self) -> Iterator["_Clipping"]:
        clip, losses = self.recipe.dp.clip, self._losses()
        if self.recipe.dp.one_by_one:
            yield _Clipping(partial(_add_one_by_one, self.model, losses, clip), nullcontext)
            return
        from fedpeel.training.per_sample import watching

        with watching(self.model, clip) as gradients:

            def add(batch: Batch, counts: Tensor) -> None:
                gradients.leave_clipped_sum(torch.where(counts, losses(batch), 0))

            yield _Clipping(add, gradients.paused)

    def _flops(self, backward: Callable[[Batch, Tensor], None]) -> float:
        """Return a step's FLOPs for each sample, from a step that is thrown away."""
        meter, batch = FlopMeter(), self.data.example(2)
        with seeded("flops"), meter.apart():
            backward(batch, torch.ones(2, dtype=torch.bool, device=batch.labels.device))
        self.model.zero_grad()
        return meter.total / 2

    def _losses(self) -> Callable[[Batch], Tensor]:
        """Return each sample's loss. A user's loss and augmentation see one sample at a time."""
        task, kinds = self.recipe.task, self.recipe.augment
        assert isinstance(task, Labelled)
        criterion = task._bound_criterion(self.data)
        classes = self.data.num_classes if task.target_spec.per_pixel else 0

        def losses(batch: Batch) -> Tensor:
            parts = [batch]
            if any(map(code.is_reference, kinds)):
                parts = _samples_of(batch)
            parts = [augmented(each, kinds, classes) for each in parts]
            joined = map(torch.cat, zip(*parts, strict=True))
            inputs, labels, _ = parts[0] if len(parts) == 1 else joined
            pairs = zip(self.model(inputs).split(1), labels.split(1), strict=True)
            return torch.stack([criterion(self.model, *pair) for pair in pairs])

        return losses


class _Clipping(NamedTuple):
    add: Callable[[Batch, Tensor], None]
    """Adds to `grad` the clipped gradients of those samples of a batch that a mask counts."""
    paused: Callable[[], AbstractContextManager[None]]
    """Gives a context in which the model can be used for something else."""


def _add_one_by_one(
    model: nn.Module, losses: Callable[[Batch], Tensor], clip: float, batch: Batch, counts: Tensor
) -> None:
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for sample, counted in zip(_samples_of(batch), counts, strict=True):
        gradients = _gradients(losses(sample).sum(), trained)
        norm = torch.stack([each.norm() for each in gradients.values()]).norm()
        factor = torch.where(counted, clip / norm.clamp(min=clip), 0)
        for name, gradient in gradients.items():
            so_far = trained[name].grad
            trained[name].grad = factor * gradient if so_far is None else so_far + factor * gradient


def _samples_of(batch: Batch) -> list[Batch]:
    return list(map(Batch._make, zip(*(each.split(1) for each in batch), strict=True)))


def _poisson_batches(key: bytes, samples: int, mechanism: Mechanism) -> list[Rows]:
    """Return each step's samples. Each is chosen by itself, with the mechanism's rate."""
    stream, zeros, limit = keystream(key), bytes(4 * samples), int(mechanism.rate * 2**32)
    words = (np.frombuffer(stream.update(zeros), "<u4") for _ in range(mechanism.steps))
    return [np.flatnonzero(each.astype(np.int64) < limit) for each in words]


def _one_row_of_each(secret: bytes, groups: Rows, mechanism: Mechanism) -> list[Rows]:
    """Return each step's rows: a random one of each patient that the step has sampled.

    A patient so adds one clipped gradient to a step at most, however many rows she has.
    """
    by_group, sizes = np.argsort(groups, kind="stable"), np.unique(groups, return_counts=True)[1]
    starts, stream, drawn = sizes.cumsum() - sizes, keystream(derived(secret, "rows")), []
    for chosen in _poisson_batches(derived(secret, "batches"), len(sizes), mechanism):
        words = np.frombuffer(stream.update(bytes(4 * len(chosen))), "<u4")
        drawn.append(by_group[starts[chosen] + words % sizes[chosen]])
    return drawn


def _padded(rows: Rows, batch_size: int) -> Rows:
    """Return the rows, repeated up to a multiple of a quarter of the batch size."""
    unit = max(8, batch_size // 4)
    return np.resize(rows, len(rows) + -len(rows) % unit)


def _gradients(loss: Tensor, parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    found = torch.autograd.grad(loss, [*parameters.values()], retain_graph=True, allow_unused=True)
    pairs = zip(parameters, found, strict=True)
    return {name: each.to_dense() for name, each in pairs if each is not None}
