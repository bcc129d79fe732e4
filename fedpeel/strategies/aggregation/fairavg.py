from fedpeel.strategies.base import Strategy
from fedpeel.strategies.rules import AnyRule, Mean


class FairAvg(Strategy):
    """Average the clients' models with equal weights, whatever their sizes."""

    rule: AnyRule = Mean(weighting="uniform")
