from fedpeel.models import Layers
from fedpeel.strategies.base import Strategy


class FedBN(Strategy):
    """Normalisation layers and their statistics never leave their client (Li et al., 2021)."""

    private: Layers = ("norm",)

    uploads = "all but the normalisation layers"
