"""Loss terms that several methods share."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn import functional


def squared_distance(model: nn.Module, weights: Mapping[str, Tensor]) -> Tensor | float:
    """Return ‖w − g‖² over the parameters that are both in the model and in `weights`."""
    return sum(
        functional.mse_loss(parameter, weights[name], reduction="sum")
        for name, parameter in model.named_parameters()
        if name in weights
    )


def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    """Return KL(teacher ‖ student) between two batches of scores. The teacher gets no gradient."""
    wanted = teacher.detach().log_softmax(1)
    return (wanted.exp() * (wanted - student.log_softmax(1))).sum(1).mean()
