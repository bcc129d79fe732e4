"""The sum of a batch's clipped gradients, by Opacus' fast gradient clipping (Lee and Kifer, 2021).

One backward pass finds each sample's norm, and a second one takes the losses weighted by that.
Only a run with `dp` imports this.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from opacus.grad_sample.functorch import prepare_layer
from opacus.grad_sample.grad_sample_module_fast_gradient_clipping import (
    GradSampleHooksFastGradientClipping,
)
from torch import Tensor, nn


class SampleGradients(GradSampleHooksFastGradientClipping):  # type: ignore[misc]
    def add_hooks(self, **_: Any) -> None:
        """Opacus hooks the modules, which forbids `ReLU(inplace=True)` and ResNet's `+=`."""
        layers = list(self.iterate_submodules(self._module))
        for layer in (each for each in layers if type(each) not in self.GRAD_SAMPLERS):
            prepare_layer(layer)
        self.autograd_grad_sample_hooks = [at.register_forward_hook(self._watch) for at in layers]
        self.hooks_enabled = True
        self._outputs: list[Tensor] = []

    def norms(self, losses: Tensor) -> dict[nn.Parameter, Tensor]:
        """Of each sample's gradient, for the parameters that Opacus covers."""
        for parameter in self.trainable_parameters:
            parameter._norm_sample = None
        outputs, self._outputs = self._outputs, []
        torch.autograd.grad(losses.sum(), outputs, retain_graph=True, allow_unused=True)
        self._forget()
        found = {each: each._norm_sample for each in self.trainable_parameters}
        return {each: norms for each, norms in found.items() if norms is not None}

    def leave_clipped_sum(self, losses: Tensor) -> None:
        """In `grad`. A parameter that the norms do not cover gets nothing of the samples."""
        covered = self.norms(losses)
        norms = torch.stack([*covered.values()]).norm(dim=0)
        with self.paused():
            factors = self.max_grad_norm / norms.clamp(min=self.max_grad_norm)
            torch.autograd.backward(losses, factors.to(losses.dtype), inputs=[*covered])

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.disable_hooks()
        try:
            yield
        finally:
            self.enable_hooks()

    def cleanup(self) -> None:
        self._forget()
        super().cleanup()

    def _watch(self, layer: nn.Module, inputs: Sequence[Tensor], output: Any) -> Any:
        if not (self.hooks_enabled and isinstance(output, Tensor) and output.requires_grad):
            return output
        # Opacus unfolds a convolution's input by strides that channels-last does not have.
        # `contiguous` would keep them where a map has one pixel, or one channel.
        plain = [each.clone(memory_format=torch.contiguous_format) for each in inputs]
        self.capture_activations_hook(layer, plain, output)

        def measure(gradient: Tensor) -> None:
            self.capture_backprops_hook(layer, None, (gradient,), "sum", True)

        output.register_hook(measure)
        self._outputs.append(output)
        return output.clone()

    def _forget(self) -> None:
        """A layer whose output was not used still has its inputs."""
        for layer in self._module.modules():
            vars(layer).pop("activations", None)
            vars(layer).pop("max_batch_len", None)
        for parameter in self.trainable_parameters:
            parameter._forward_counter = 0


@contextmanager
def watching(model: nn.Module, clip: float) -> Iterator[SampleGradients]:
    hooks = SampleGradients(model, loss_reduction="sum", strict=False, max_grad_norm=clip)
    try:
        yield hooks
    finally:
        hooks.cleanup()
