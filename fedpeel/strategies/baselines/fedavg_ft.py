from fedpeel.strategies.adaptations import AnyAdaptation, FineTune
from fedpeel.strategies.base import Strategy


class FedAvgFT(Strategy):
    """FedAvg, after which each client fine-tunes the classifier on its own data."""

    adapt: AnyAdaptation = FineTune()
