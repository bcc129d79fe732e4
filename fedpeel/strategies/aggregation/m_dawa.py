from fedpeel.strategies.base import Strategy
from fedpeel.strategies.rules import AnyRule, ModelDivergence


class MDAWA(Strategy):
    """L-DAWA with one cosine for the whole model (Rehman et al., 2023)."""

    rule: AnyRule = ModelDivergence()
