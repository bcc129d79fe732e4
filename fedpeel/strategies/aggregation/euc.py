from fedpeel.strategies.base import Strategy
from fedpeel.strategies.rules import AnyRule, Discrepancy


class EUC(Strategy):
    """Update less often the layers on which the clients differ least (our reconstruction).

    The L-DAWA paper (Rehman et al., 2023) names the measure but gives no rule, so the rule is ours.
    It is described under `strategy.rule=euc`.
    """

    rule: AnyRule = Discrepancy()
