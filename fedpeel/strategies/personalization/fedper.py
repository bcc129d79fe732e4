from fedpeel.models import Layers
from fedpeel.strategies.base import Strategy


class FedPer(Strategy):
    """The classifier never leaves its client (Arivazhagan et al., 2019)."""

    private: Layers = ("head",)

    uploads = "the extractor"
