"""The sum of a batch's clipped gradients, by Opacus' fast gradient clipping (Lee and Kifer, 2021).

One backward pass finds the norm of each sample's gradient. A second one weights each sample's loss
by its clipping factor. Importing Opacus is slow, so only a run with `dp` imports this module.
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
        """Hook each layer's output tensor.

        Opacus would hook the modules, which forbids `ReLU(inplace=True)` and ResNet's `+=`.
        """
        layers = list(self.iterate_submodules(self._module))
        for layer in (each for each in layers if type(each) not in self.GRAD_SAMPLERS):
            prepare_layer(layer)
        self.autograd_grad_sample_hooks = [at.register_forward_hook(self._watch) for at in layers]
        self.hooks_enabled = True
        self._outputs: list[Tensor] = []

    def norms(self, losses: Tensor) -> dict[nn.Parameter, Tensor]:
        """Return the norm of each sample's gradient, for each parameter that Opacus covers."""
        for parameter in self.trainable_parameters:
            parameter._norm_sample = None
        outputs, self._outputs = self._outputs, []
        torch.autograd.grad(losses.sum(), outputs, retain_graph=True, allow_unused=True)
        self._forget()
        found = {each: each._norm_sample for each in self.trainable_parameters}
        return {each: norms for each, norms in found.items() if norms is not None}

    def leave_clipped_sum(self, losses: Tensor) -> None:
        """Add the sum of the clipped gradients to `grad`, only for parameters that have norms."""
        covered = self.norms(losses)
        norms = torch.stack([*covered.values()]).norm(dim=0)
        with self.paused():
            factors = self.max_grad_norm / norms.clamp(min=self.max_grad_norm)
            torch.autograd.backward(losses, factors.to(losses.dtype), inputs=[*covered])

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within the block, passes through the model are not watched."""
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
        # Opacus assumes the default strides when it unfolds a convolution's input. `contiguous`
        # would keep channels-last strides on a map with one pixel or one channel.
        plain = [each.clone(memory_format=torch.contiguous_format) for each in inputs]
        self.capture_activations_hook(layer, plain, output)

        def measure(gradient: Tensor) -> None:
            self.capture_backprops_hook(layer, None, (gradient,), "sum", True)

        output.register_hook(measure)
        self._outputs.append(output)
        return output.clone()

    def _forget(self) -> None:
        """Drop the inputs that Opacus still holds for layers whose output was not used."""
        for layer in self._module.modules():
            vars(layer).pop("activations", None)
            vars(layer).pop("max_batch_len", None)
        for parameter in self.trainable_parameters:
            parameter._forward_counter = 0


@contextmanager
def watching(model: nn.Module, clip: float) -> Iterator[SampleGradients]:
    """Hook the model for the length of the block, to clip each sample's gradient to `clip`."""
    hooks = SampleGradients(model, loss_reduction="sum", strict=False, max_grad_norm=clip)
    try:
        yield hooks
    finally:
        hooks.cleanup()
