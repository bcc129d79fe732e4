from fedpeel.strategies.base import Strategy
from fedpeel.strategies.rules import AnyRule, Mean


class LossWeighted(Strategy):
    """Average the clients' models by softmax(−training loss)."""

    rule: AnyRule = Mean(weighting="loss")
