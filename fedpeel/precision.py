"""float64, which Apple's GPUs lack."""

from torch import Tensor

WITHOUT_FLOAT64 = {"mps"}


def as_float64(tensor: Tensor) -> Tensor:
    """On its own device where that can hold it, and else on the CPU."""
    return (tensor.cpu() if tensor.device.type in WITHOUT_FLOAT64 else tensor).double()
