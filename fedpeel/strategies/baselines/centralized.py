from fedpeel.strategies.base import Strategy


class Centralized(Strategy):
    """Train one model on all clients' samples, to show what pooling the data would give.

    The model is scored on all clients' held-out samples, so its scores are comparable with those of
    the other methods.
    """

    shared = None
    pools_data = True
    uploads = "nothing, as the data is pooled"

    @classmethod
    def accepts_families(cls) -> bool:
        return False
