"""Computing in float64, also where the device lacks it, as Apple's GPUs do."""

from torch import Tensor

WITHOUT_FLOAT64 = {"mps"}


def as_float64(tensor: Tensor) -> Tensor:
    """Return the tensor in float64: on its own device if that supports it, or else on the CPU."""
    return (tensor.cpu() if tensor.device.type in WITHOUT_FLOAT64 else tensor).double()
