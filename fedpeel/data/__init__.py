"""Reads samples from files and functions, and deals them out to clients."""

from fedpeel.data.cache import open_cached
from fedpeel.data.dataset import Dataset
from fedpeel.data.inputs import prepare, read_inputs
from fedpeel.data.loader import load, load_like
from fedpeel.data.partitions import PARTITIONS, Partition
from fedpeel.data.preparation import Preparation
from fedpeel.data.resolver import DATASETS
from fedpeel.data.settings import DataSettings
from fedpeel.data.shares import deal
from fedpeel.data.source import SPLITS, UNLABELLED, Share

__all__ = [
    "DATASETS", "PARTITIONS", "SPLITS", "UNLABELLED", "DataSettings", "Dataset", "Partition",
    "Preparation", "Share", "deal", "load", "load_like", "open_cached", "prepare", "read_inputs",
]  # fmt: skip
