"""DP-SGD (Abadi et al., 2016): Poisson samples, clipped gradients, and noise in every step."""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fedpeel.errors import InputError, describe
from fedpeel.randomness import seeded
from fedpeel.settings import code
from fedpeel.text import listed
from fedpeel.training.augmentation import augmented
from fedpeel.training.batches import Batch, Batches
from fedpeel.training.flops import FlopMeter
from fedpeel.training.noise import Mechanism, add_noise
from fedpeel.training.recipe import Recipe
from fedpeel.training.tasks.labelled import Labelled

_OTHER_LEVEL = "Choose another model, `freeze` those layers, or use dp.level=client."


@dataclass(frozen=True)
class NoisyGradients:
    recipe: Recipe
    model: nn.Module
    data: Batches

    def steps(self, mechanism: Mechanism, parameters: list[nn.Parameter]) -> Iterator[int]:
        """Leave each step's gradient in `grad`, and yield the step's index."""
        from opacus.utils.uniform_sampler import UniformWithReplacementSampler

        from fedpeel.training.per_sample import watching

        data, clip, meter = self.data, self.recipe.dp.clip, FlopMeter()
        expected = mechanism.rate * data.samples if mechanism.rate == 1 else self.recipe.batch_size
        sampler = UniformWithReplacementSampler(
            num_samples=data.samples, sample_rate=mechanism.rate, steps=mechanism.steps
        )
        draws, losses, flops = iter(sampler), self._losses(), dict[int, int]()
        with watching(self.model, clip) as gradients:
            for index in range(mechanism.steps):
                # Whoever knew the seed would know which samples a step has, and their dropout.
                with seeded(secrets.token_hex()):
                    if chosen := next(draws):
                        order = torch.tensor(chosen, device=data.labels.device)
                        batch = replace(data, order=order, batch_size=len(chosen)).batch(0)
                        with meter.batch(next(iter(flops), len(chosen)), flops):
                            gradients.leave_clipped_sum(losses(batch))
                for parameter in parameters:
                    dense = (
                        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    )
                    parameter.grad = dense.to_dense()
                sums = [each.grad for each in parameters if each.grad is not None]
                add_noise(sums, mechanism.noise * clip)
                torch._foreach_div_(sums, expected)
                with gradients.paused():
                    yield index
        for size, count in flops.items() if data.meter else ():
            assert data.meter is not None  # of the expected samples, since the drawn are secret
            data.meter.add(round(count / size * expected * mechanism.steps))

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
                + _OTHER_LEVEL
            ) from None
        now = dict(model.named_buffers())
        missed = [name for name in true[0] if trained[name] not in norms]
        if wrong := missed or [name for name in buffers if not now[name].equal(buffers[name])]:
            problem = "no gradient for each sample" if missed else "samples change without noise"
            raise InputError(
                f"Under DP-SGD {listed(wrong, 4)} cannot be trained: {problem}. {_OTHER_LEVEL}"
            )
        wanted = torch.tensor([[float(own[name].norm()) for own in true] for name in true[0]])
        found = torch.stack([norms[trained[name]] for name in true[0]]).to(wanted)
        agrees = found.isclose(wanted, rtol=1e-2, atol=1e-4 * float(wanted.max())).all(1)
        if wrong := [name for name, ok in zip(true[0], agrees, strict=True) if not ok]:
            raise InputError(
                f"DP-SGD cannot bound a sample's gradient in {listed(wrong, 3)}: the model mixes "
                f"the samples of a batch, or uses a layer's weights outside it. {_OTHER_LEVEL}"
            )

    def _losses(self) -> Callable[[Batch], Tensor]:
        """Each sample is put to the loss, and to a user's augmentation, by itself."""
        task, kinds = self.recipe.task, self.recipe.augment
        assert isinstance(task, Labelled)
        criterion = task._bound_criterion(self.data)
        classes = self.data.num_classes * (task.target == "mask")

        def losses(batch: Batch) -> Tensor:
            parts = [batch]
            if any(map(code.is_reference, kinds)):
                parts = list(map(Batch._make, zip(*(each.split(1) for each in batch), strict=True)))
            parts = [augmented(each, kinds, classes) for each in parts]
            inputs, labels, _ = map(torch.cat, zip(*parts, strict=True))
            pairs = zip(self.model(inputs).split(1), labels.split(1), strict=True)
            return torch.stack([criterion(self.model, *pair) for pair in pairs])

        return losses


def _gradients(loss: Tensor, parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    found = torch.autograd.grad(loss, [*parameters.values()], retain_graph=True, allow_unused=True)
    pairs = zip(parameters, found, strict=True)
    return {name: each.to_dense() for name, each in pairs if each is not None}
