from fedpeel.strategies.base import Strategy
from fedpeel.strategies.rules import AnyRule, Discrepancy


class EUC(Strategy):
    """Hold the layers on which clients differ least (our reconstruction)."""

    rule: AnyRule = Discrepancy()
