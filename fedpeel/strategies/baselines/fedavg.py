from fedpeel.strategies.base import Strategy


class FedAvg(Strategy):
    """Average the clients' models, weighted by their sample counts (McMahan et al., 2017).

    Buffers, including BatchNorm's running statistics, are averaged like parameters.
    """
