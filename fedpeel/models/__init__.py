"""Networks, and the names of their parts."""

from fedpeel.models.choice import MODELS, Models, ModelSettings
from fedpeel.models.parts import Layers, head_name, is_norm, select

__all__ = ["MODELS", "Layers", "ModelSettings", "Models", "head_name", "is_norm", "select"]
