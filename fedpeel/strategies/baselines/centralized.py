from fedpeel.strategies.base import Strategy


class Centralized(Strategy):
    """One model trains on all clients' samples: what pooling the data would give.

    It is scored on all their held-out samples, so its figures stand beside the other methods'.
    """

    shared = None
    pools_data = True
    uploads = "nothing, as the data is pooled"

    @classmethod
    def accepts_families(cls) -> bool:
        return False
