"""Where samples come from, and how they are dealt out to clients."""

from fedpeel.data.cache import Dataset, open_cached
from fedpeel.data.loading import DATASETS, load
from fedpeel.data.partitions import PARTITIONS, Partition
from fedpeel.data.settings import DataSettings
from fedpeel.data.shares import deal
from fedpeel.data.source import SPLITS, UNLABELLED, Share

__all__ = [
    "DATASETS",
    "PARTITIONS",
    "SPLITS",
    "UNLABELLED",
    "DataSettings",
    "Dataset",
    "Partition",
    "Share",
    "deal",
    "load",
    "open_cached",
]
