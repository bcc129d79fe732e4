"""Federated methods: one file each, holding its client half and its server half."""

from fedpeel.strategies.base import Strategy
from fedpeel.strategies.catalogue import Strategies
from fedpeel.strategies.centralized import Centralized
from fedpeel.strategies.ditto import Ditto
from fedpeel.strategies.euc import EUC
from fedpeel.strategies.fairavg import FairAvg
from fedpeel.strategies.fedala import FedALA
from fedpeel.strategies.fedar import FedAR
from fedpeel.strategies.fedara import FedARA
from fedpeel.strategies.fedavg import FedAvg
from fedpeel.strategies.fedavg_ft import FedAvgFT
from fedpeel.strategies.fedbn import FedBN
from fedpeel.strategies.feddyn import FedDyn
from fedpeel.strategies.fedfip import FedFIP
from fedpeel.strategies.fedper import FedPer
from fedpeel.strategies.fedproto import FedProto
from fedpeel.strategies.fedprox import FedProx
from fedpeel.strategies.fedu import FedU
from fedpeel.strategies.fedyogi import FedYogi
from fedpeel.strategies.l_dawa import LDAWA
from fedpeel.strategies.local import Local
from fedpeel.strategies.loss_weighted import LossWeighted
from fedpeel.strategies.m_dawa import MDAWA
from fedpeel.strategies.partialfed import PartialFed
from fedpeel.strategies.scaffold import Scaffold

__all__ = [
    "EUC",
    "LDAWA",
    "MDAWA",
    "STRATEGIES",
    "Centralized",
    "Ditto",
    "FairAvg",
    "FedALA",
    "FedAR",
    "FedARA",
    "FedAvg",
    "FedAvgFT",
    "FedBN",
    "FedDyn",
    "FedFIP",
    "FedPer",
    "FedProto",
    "FedProx",
    "FedU",
    "FedYogi",
    "Local",
    "LossWeighted",
    "PartialFed",
    "Scaffold",
    "Strategy",
]

STRATEGIES = Strategies(
    "strategy",
    Strategy,
    {
        "fedavg": FedAvg,
        "local": Local,
        "fedprox": FedProx,
        "fedper": FedPer,
        "fedbn": FedBN,
        "partialfed": PartialFed,
        "fedavg-ft": FedAvgFT,
        "centralized": Centralized,
        "feddyn": FedDyn,
        "scaffold": Scaffold,
        "fedproto": FedProto,
        "ditto": Ditto,
        "fedala": FedALA,
        "l-dawa": LDAWA,
        "m-dawa": MDAWA,
        "fedfip": FedFIP,
        "fedara": FedARA,
        "fedar": FedAR,
        "fairavg": FairAvg,
        "loss-weighted": LossWeighted,
        "euc": EUC,
        "fedu": FedU,
        "fedyogi": FedYogi,
    },
    group="fedpeel.strategies",
)
