"""Ablations of FDSE, which show what its two kinds of sharing cost under label skew."""

from fedpeel import Strategy
from fedpeel.strategies.domains.fdse import FDSE


class SharedStatistics(FDSE):
    """FDSE, with its erasers' BatchNorm statistics averaged like the others."""

    def kept_home(self, module):
        return set()


class PlainMean(FDSE):
    """FDSE, with FedAvg's mean in place of its consensus and its mixed erasers."""

    aggregate = Strategy.aggregate


class Both(SharedStatistics, PlainMean):
    """FDSE's network and loss, trained as FedAvg trains."""
