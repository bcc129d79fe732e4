from fedpeel.models import Layers
from fedpeel.strategies.base import Strategy


class FedBN(Strategy):
    """Keep normalisation layers and their statistics private to each client (Li et al., 2021)."""

    private: Layers = ("norm",)

    uploads = "all but the normalisation layers"
