"""Making a network's output what the task's loss expects: scores, with an axis for them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

_SOFTMAX = (
    "The model ends in a softmax, and the loss has one too, so its logarithm is taken first. "
    "It is more exact to leave the softmax out."
)
_SIGMOID = (
    "The model ends in a sigmoid, but the loss applies a softmax to it and so cannot come near 0. "
    "Leave the sigmoid out."
)
_UNDONE = (
    "The model ends in a sigmoid, and the loss has one too, so it is undone first. It is more "
    "exact to leave the sigmoid out."
)
_VIEWS = ("Squeeze", "Unsqueeze", "View", "Reshape", "UnsafeView", "Select")


@dataclass(frozen=True)
class Ending:
    """A forward hook, from what the network returns to the scores."""

    flat: bool = False
    """It has no axis for its one output."""
    softmax: bool = False
    sigmoid: bool = False
    one_logit: bool = False
    """That of the second of two classes. The first gets 0."""

    def __call__(self, network: nn.Module, inputs: object, output: Tensor) -> Tensor:
        output = output[:, None] if self.flat else output
        if self.softmax:
            return (output + 1e-30).log()
        return self.for_both_classes(output.float().logit(1e-7) if self.sigmoid else output)

    def for_both_classes(self, logits: Tensor) -> Tensor:
        return torch.cat([torch.zeros_like(logits), logits], 1) if self.one_logit else logits


def expect_scores(network: nn.Module, output: Tensor, kind: str, shape: tuple[int, ...]) -> Tensor:
    """From the `output` for some samples, with its graph. `shape` is what the task wants of it."""
    flat = output.ndim == len(shape) - 1 > 0
    values, exclusive = (output[:, None] if flat else output).detach(), kind in ("class", "mask")
    if values.ndim < 2:
        return output
    one_logit = exclusive and (values.shape[1], shape[1]) == (1, 2)
    sums, sigmoid = values.float().sum(1), kind != "numbers" and _ends_in_sigmoid(output)
    softmax = bool((values >= 0).all()) and sums.allclose(torch.ones_like(sums), atol=1e-4)
    softmax &= exclusive and not one_logit
    ending = Ending(flat, softmax, sigmoid and (one_logit or not exclusive), one_logit)
    if ending != Ending():
        network.register_forward_hook(ending)
    note = _SOFTMAX if softmax else _UNDONE if ending.sigmoid else _SIGMOID * sigmoid
    vars(network).update(fedpeel_ending=ending, fedpeel_note=note)
    return ending(network, (), output.detach())


def ending_of(model: nn.Module) -> Ending:
    found: Ending = vars(model).get("fedpeel_ending", Ending())
    return found


def as_returned(model: nn.Module, output: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For a user's own loss, which was written for what the model itself returns."""
    ending = ending_of(model)
    output = output[:, 1:] if ending.one_logit else output
    output = output.exp() if ending.softmax else output.sigmoid() if ending.sigmoid else output
    output = output[:, 0] if ending.flat else output
    alike = ending.one_logit or ending.flat
    return output, labels.to(output.dtype).view(output.shape) if alike else labels


def notes_on(model: nn.Module) -> list[str]:
    keys = ("fedpeel_note", "fedpeel_precision", "fedpeel_norms")
    return list(filter(None, (vars(each).get(key) for each in model.modules() for key in keys)))


def _ends_in_sigmoid(output: Tensor) -> bool:
    step = output.grad_fn
    while step is not None and step.name().startswith(_VIEWS):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith("Sigmoid")
