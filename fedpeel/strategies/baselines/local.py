from fedpeel.strategies.base import Strategy


class Local(Strategy):
    """Train each client alone and send nothing. A federated method has to beat this baseline."""

    shared = None
    uploads = "nothing"
