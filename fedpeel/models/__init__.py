"""Networks, and the names of their parts."""

from fedpeel.models.choice import MODELS, ModelSettings
from fedpeel.models.factory import Models
from fedpeel.models.parts import Layers, head_inputs, head_name, is_norm, linear_head, select

__all__ = [
    "MODELS", "Layers", "ModelSettings", "Models", "head_inputs", "head_name", "is_norm",
    "linear_head", "select",
]  # fmt: skip
