from fedpeel.strategies.base import Strategy
from fedpeel.strategies.rules import AnyRule, LayerDivergence


class LDAWA(Strategy):
    """Scale each client's tensors by their cosine with the global ones (Rehman et al., 2023).

    The published rule can shrink a layer round after round. A run warns when it does, and
    `fairavg` is the same rule without δ, so compare the two.

    The paper's set-up is examples/papers/l-dawa.toml: self-supervised training, for 200 rounds.
    """

    rule: AnyRule = LayerDivergence()
