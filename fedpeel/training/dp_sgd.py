"""DP-SGD (Abadi et al., 2016): Poisson samples, clipped gradients, and noise in every step."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fedpeel.cipher import derived, keystream
from fedpeel.config import code
from fedpeel.data.source import Rows
from fedpeel.errors import InputError, describe
from fedpeel.randomness import seeded
from fedpeel.tasks.batch import Batch
from fedpeel.tasks.labelled import Labelled
from fedpeel.text import listed
from fedpeel.training.augmentation import augmented
from fedpeel.training.batches import Batches
from fedpeel.training.eager import Fit
from fedpeel.training.flops import FlopMeter
from fedpeel.training.loops import Loops
from fedpeel.training.noise import GaussianNoise, Mechanism
from fedpeel.training.optimizers import Groups
from fedpeel.training.recipe import Recipe
from fedpeel.trees import Tree

_OTHER_LEVEL = "Choose another model, `freeze` those layers, or use dp.level=client."


@dataclass(frozen=True)
class NoisyGradients:
    recipe: Recipe
    model: nn.Module
    data: Batches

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
        from fedpeel.training.per_sample import watching

        data, device = replace(self.data, meter=None), self.data.labels.device
        parameters = [each for group in groups.values() for each in group]
        clip, losses, on_gpu = self.recipe.dp.clip, self._losses(), loops.stream is not None
        expected = data.samples if mechanism.rate == 1 else self.recipe.batch_size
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
            gradients.leave_clipped_sum(torch.where(counts, losses(batch), 0))
            return finish(index)

        fit = Fit({"model": self.model}, groups, data, sizes, backward, trees, on_gpu, draw)
        with watching(self.model, clip) as gradients:
            if self.data.meter:  # of the expected samples, since the drawn ones are secret
                flops = self._flops(lambda batch: gradients.leave_clipped_sum(losses(batch)))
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

    def _flops(self, backward: Callable[[Batch], None]) -> float:
        """Return a step's FLOPs for each sample, from a step that is thrown away."""
        meter, batch = FlopMeter(), self.data.example(2)
        with seeded("flops"), meter.apart():
            backward(batch)
        self.model.zero_grad()
        return meter.total / 2

    def check(self, batch: Batch) -> None:
        """Refuse a model for which Opacus' norms are not those of the samples' own gradients."""
        from fedpeel.training.per_sample import watching

        model = self.model
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        buffers = {name: each.clone() for name, each in model.named_buffers()}
        try:
            with watching(model, self.recipe.dp.clip) as gradients:
                losses = self._losses()(batch)
                norms = gradients.norms(losses)
                with gradients.paused():
                    true = [_gradients(loss, trained) for loss in losses]
        except Exception as error:
            raise InputError(
                f"DP-SGD cannot find this model's gradient for each sample ({describe(error)}). "
                + _OTHER_LEVEL,
                code="privacy.unsupported-model",
            ) from None
        now = dict(model.named_buffers())
        missed = [name for name in true[0] if trained[name] not in norms]
        if wrong := missed or [name for name in buffers if not now[name].equal(buffers[name])]:
            problem = "no gradient for each sample" if missed else "samples change without noise"
            raise InputError(
                f"Under DP-SGD {listed(wrong, 4)} cannot be trained: {problem}. {_OTHER_LEVEL}",
                code="privacy.unsupported-model",
            )
        wanted = torch.tensor([[float(own[name].norm()) for own in true] for name in true[0]])
        found = torch.stack([norms[trained[name]] for name in true[0]]).to(wanted)
        agrees = found.isclose(wanted, rtol=1e-2, atol=1e-4 * float(wanted.max())).all(1)
        if wrong := [name for name, ok in zip(true[0], agrees, strict=True) if not ok]:
            raise InputError(
                f"DP-SGD cannot bound a sample's gradient in {listed(wrong, 3)}: the model mixes "
                f"the samples of a batch, or uses a layer's weights outside it. {_OTHER_LEVEL}",
                code="privacy.unsupported-model",
            )

    def _losses(self) -> Callable[[Batch], Tensor]:
        """Return each sample's loss. A user's loss and augmentation see one sample at a time."""
        task, kinds = self.recipe.task, self.recipe.augment
        assert isinstance(task, Labelled)
        criterion = task._bound_criterion(self.data)
        classes = self.data.num_classes if task.target_spec.per_pixel else 0

        def losses(batch: Batch) -> Tensor:
            parts = [batch]
            if any(map(code.is_reference, kinds)):
                parts = list(map(Batch._make, zip(*(each.split(1) for each in batch), strict=True)))
            parts = [augmented(each, kinds, classes) for each in parts]
            joined = map(torch.cat, zip(*parts, strict=True))
            inputs, labels, _ = parts[0] if len(parts) == 1 else joined
            pairs = zip(self.model(inputs).split(1), labels.split(1), strict=True)
            return torch.stack([criterion(self.model, *pair) for pair in pairs])

        return losses


def _poisson_batches(key: bytes, samples: int, mechanism: Mechanism) -> list[Rows]:
    """Return each step's samples. Each is chosen by itself, with the mechanism's rate."""
    stream, zeros, limit = keystream(key), bytes(4 * samples), int(mechanism.rate * 2**32)
    words = (np.frombuffer(stream.update(zeros), "<u4") for _ in range(mechanism.steps))
    return [np.flatnonzero(each.astype(np.int64) < limit) for each in words]


def _padded(rows: Rows, batch_size: int) -> Rows:
    """Return the rows, repeated up to a multiple of a quarter of the batch size."""
    unit = max(8, batch_size // 4)
    return np.resize(rows, len(rows) + -len(rows) % unit)


def _gradients(loss: Tensor, parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    found = torch.autograd.grad(loss, [*parameters.values()], retain_graph=True, allow_unused=True)
    pairs = zip(parameters, found, strict=True)
    return {name: each.to_dense() for name, each in pairs if each is not None}
