from fedpeel.strategies.base import Strategy
from fedpeel.strategies.rules import AnyRule, Yogi


class FedYogi(Strategy):
    """Take an adaptive step on the server towards the clients' mean (Reddi et al., 2021).

    The step is described under `strategy.rule=yogi`.
    """

    rule: AnyRule = Yogi()
