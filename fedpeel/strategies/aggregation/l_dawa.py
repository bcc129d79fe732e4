from fedpeel.strategies.base import Strategy
from fedpeel.strategies.rules import AnyRule, LayerDivergence


class LDAWA(Strategy):
    """Scale each client's tensors by their cosine with the global ones (Rehman et al., 2023).

    Each global tensor becomes Σ_k a_k · δ_k · w_k, where δ_k is the cosine between client k's
    tensor w_k and the previous global one. `strategy.rule=l-dawa` describes the details.

    The published rule can shrink a layer round after round, and a run warns when that happens.
    `fairavg` is the same rule without δ, so compare the two.

    examples/papers/l-dawa.toml has the paper's set-up: 200 rounds of self-supervised training.
    """

    rule: AnyRule = LayerDivergence()
