from fedpeel.models import Layers
from fedpeel.strategies.base import Strategy


class FedPer(Strategy):
    """Share the extractor, and keep the head private to each client (Arivazhagan et al., 2019)."""

    private: Layers = ("head",)

    uploads = "the extractor"
