from fedpeel.strategies.base import Strategy


class Local(Strategy):
    """Every client trains alone and nothing is sent: the mark that a method has to beat."""

    shared = None
    uploads = "nothing"
