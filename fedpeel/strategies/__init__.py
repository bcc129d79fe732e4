"""Federated methods: one file each, holding its client half and its server half."""

from fedpeel.strategies.base import Strategy
from fedpeel.strategies.catalogue import Strategies
from fedpeel.strategies.centralized import Centralized
from fedpeel.strategies.dapperfl import DapperFL
from fedpeel.strategies.ditto import Ditto
from fedpeel.strategies.euc import EUC
from fedpeel.strategies.fairavg import FairAvg
from fedpeel.strategies.fdse import FDSE
from fedpeel.strategies.fedala import FedALA
from fedpeel.strategies.fedar import FedAR
from fedpeel.strategies.fedara import FedARA
from fedpeel.strategies.fedas import FedAS
from fedpeel.strategies.fedavg import FedAvg
from fedpeel.strategies.fedavg_ft import FedAvgFT
from fedpeel.strategies.fedbabu import FedBABU
from fedpeel.strategies.fedbn import FedBN
from fedpeel.strategies.feddistill import FedDistill
from fedpeel.strategies.feddyn import FedDyn
from fedpeel.strategies.fedfa import FedFA
from fedpeel.strategies.fedfip import FedFIP
from fedpeel.strategies.fedgen import FedGen
from fedpeel.strategies.fedgh import FedGH
from fedpeel.strategies.fedheal import FedHEAL
from fedpeel.strategies.fedkd import FedKD
from fedpeel.strategies.fedlsa import FedLSA
from fedpeel.strategies.fedmrl import FedMRL
from fedpeel.strategies.fedper import FedPer
from fedpeel.strategies.fedproto import FedProto
from fedpeel.strategies.fedprox import FedProx
from fedpeel.strategies.fedrep import FedRep
from fedpeel.strategies.fedsa import FedSA
from fedpeel.strategies.fedspu import FedSPU
from fedpeel.strategies.fedsr import FedSR
from fedpeel.strategies.fedtgp import FedTGP
from fedpeel.strategies.fedtsp import FedTSP
from fedpeel.strategies.fedu import FedU
from fedpeel.strategies.fedyogi import FedYogi
from fedpeel.strategies.fml import FML
from fedpeel.strategies.l_dawa import LDAWA
from fedpeel.strategies.lg_fedavg import LGFedAvg
from fedpeel.strategies.local import Local
from fedpeel.strategies.loss_weighted import LossWeighted
from fedpeel.strategies.m_dawa import MDAWA
from fedpeel.strategies.moon import MOON
from fedpeel.strategies.partialfed import PartialFed
from fedpeel.strategies.peel import Peel
from fedpeel.strategies.pfedafm import PFedAFM
from fedpeel.strategies.scaffold import Scaffold

__all__ = [
    "EUC",
    "FDSE",
    "FML",
    "LDAWA",
    "MDAWA",
    "MOON",
    "STRATEGIES",
    "Centralized",
    "DapperFL",
    "Ditto",
    "FairAvg",
    "FedALA",
    "FedAR",
    "FedARA",
    "FedAS",
    "FedAvg",
    "FedAvgFT",
    "FedBABU",
    "FedBN",
    "FedDistill",
    "FedDyn",
    "FedFA",
    "FedFIP",
    "FedGH",
    "FedGen",
    "FedHEAL",
    "FedKD",
    "FedLSA",
    "FedMRL",
    "FedPer",
    "FedProto",
    "FedProx",
    "FedRep",
    "FedSA",
    "FedSPU",
    "FedSR",
    "FedTGP",
    "FedTSP",
    "FedU",
    "FedYogi",
    "LGFedAvg",
    "Local",
    "LossWeighted",
    "PFedAFM",
    "PartialFed",
    "Peel",
    "Scaffold",
    "Strategy",
]

STRATEGIES = Strategies(
    "strategy",
    Strategy,
    {
        "fedavg": FedAvg,
        "local": Local,
        "centralized": Centralized,
        "fedavg-ft": FedAvgFT,
        "peel": Peel,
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
        "fedprox": FedProx,
        "scaffold": Scaffold,
        "feddyn": FedDyn,
        "moon": MOON,
        "fedper": FedPer,
        "fedbn": FedBN,
        "partialfed": PartialFed,
        "lg-fedavg": LGFedAvg,
        "fedrep": FedRep,
        "fedbabu": FedBABU,
        "ditto": Ditto,
        "fedala": FedALA,
        "fedas": FedAS,
        "pfedafm": PFedAFM,
        "fedspu": FedSPU,
        "fedproto": FedProto,
        "feddistill": FedDistill,
        "fedgh": FedGH,
        "fedtgp": FedTGP,
        "fedsa": FedSA,
        "fedtsp": FedTSP,
        "fml": FML,
        "fedkd": FedKD,
        "fedmrl": FedMRL,
        "fedgen": FedGen,
        "fedfa": FedFA,
        "fedsr": FedSR,
        "dapperfl": DapperFL,
        "fedheal": FedHEAL,
        "fedlsa": FedLSA,
        "fdse": FDSE,
    },
    group="fedpeel.strategies",
)
