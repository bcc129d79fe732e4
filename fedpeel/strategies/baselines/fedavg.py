from fedpeel.strategies.base import Strategy


class FedAvg(Strategy):
    """Average the clients' models, weighted by their samples (McMahan et al., 2017).

    Buffers are averaged like parameters, BatchNorm's running statistics among them.
    """
