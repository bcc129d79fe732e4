"""Federated methods: one file each, holding its client half and its server half."""

from fedpeel.settings import Catalogue
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.ditto import Ditto
from fedpeel.strategies.fedala import FedALA
from fedpeel.strategies.fedavg import FedAvg
from fedpeel.strategies.fedbn import FedBN
from fedpeel.strategies.fedper import FedPer
from fedpeel.strategies.fedproto import FedProto
from fedpeel.strategies.fedprox import FedProx
from fedpeel.strategies.local import Local
from fedpeel.strategies.scaffold import Scaffold

__all__ = [
    "STRATEGIES",
    "Ditto",
    "FedALA",
    "FedAvg",
    "FedBN",
    "FedPer",
    "FedProto",
    "FedProx",
    "Local",
    "Scaffold",
    "Strategy",
]

STRATEGIES: Catalogue[Strategy] = Catalogue(
    "strategy",
    Strategy,
    {
        "fedavg": FedAvg,
        "local": Local,
        "fedprox": FedProx,
        "fedper": FedPer,
        "fedbn": FedBN,
        "scaffold": Scaffold,
        "fedproto": FedProto,
        "ditto": Ditto,
        "fedala": FedALA,
    },
)
