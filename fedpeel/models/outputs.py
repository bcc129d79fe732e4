"""Making a network's output the scores that cross-entropy expects."""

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


def expect_scores(network: nn.Module, output: Tensor, last: nn.Module | None) -> None:
    """From the `output` for some samples, and the `last` module that ran."""
    sums = output.float().sum(1)
    if bool((output >= 0).all()) and sums.allclose(torch.ones_like(sums), atol=1e-4):
        network.register_forward_hook(_logarithm)
        vars(network)["fedpeel_ending"] = _SOFTMAX
    elif isinstance(last, nn.Sigmoid) and bool(((output >= 0) & (output <= 1)).all()):
        vars(network)["fedpeel_ending"] = _SIGMOID


def as_returned(model: nn.Module, output: Tensor) -> Tensor:
    """For a user's own loss, which was written for what the model itself returns."""
    return output.exp() if vars(model).get("fedpeel_ending") == _SOFTMAX else output


def notes_on(model: nn.Module) -> list[str]:
    return list(filter(None, (vars(each).get("fedpeel_ending") for each in model.modules())))


def _logarithm(network: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return (output + 1e-30).log()
