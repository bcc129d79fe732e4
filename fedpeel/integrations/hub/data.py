"""Reads `hf://name`, a data set on Hugging Face's hub, through flwr-datasets."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

from fedpeel.data.preparation import Preparation
from fedpeel.data.request import SourceSettings
from fedpeel.data.settings import HUB_PREFIX
from fedpeel.data.source import Listing, Source, split_named, stamp_of
from fedpeel.data.tables.samples import Part, listing_of
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError, describe
from fedpeel.text import listed


def optional(module: str, wanted_for: str) -> ModuleType:
    """Import and return a module that comes with flwr-datasets, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{wanted_for} needs flwr-datasets ({error}): pip install flwr-datasets.",
            code="data.missing-extra",
        ) from None


def from_hub(settings: SourceSettings, like: Preparation | None) -> Source:
    splits = _fetched(settings)
    files = [Path(file["filename"]) for split in splits.values() for file in split.cache_files]

    def listing() -> Listing:
        known = {name: split_named(name) if len(splits) > 1 else "train" for name in splits}
        if "train" not in known.values():
            raise InputError(
                f"{settings.name} has no train split, only {listed(splits)}. Choose among them "
                "in a function, save them as Parquet, or set data.subset.",
                code="data.no-training-samples",
            )
        parts = [
            Part(_table(f"{settings.name} {name}", splits[name]), split)
            for name, split in known.items()
            if split
        ]
        found = listing_of(parts, settings, like)
        others = [name for name, split in known.items() if not split]
        if others:
            found.notes.append(f"Splits that are not used: {listed(others)}.")
        return found

    return Source(listing, stamp_of(files) or None)


def _fetched(settings: SourceSettings) -> dict[str, Any]:
    """Download the data set unless it is cached, and return its splits by name."""
    flower = optional("flwr_datasets", f"data={settings.name}")
    splits: dict[str, Any] = {}

    def keep(fetched: Any) -> Any:
        splits.update({str(name): split for name, split in fetched.items()})
        return fetched

    try:
        # `load_split` would report the data set's name to Flower's telemetry. This does not.
        _ = flower.FederatedDataset(
            dataset=settings.name.removeprefix(HUB_PREFIX).removeprefix("datasets/"),
            subset=settings.subset,
            preprocessor=keep,
            partitioners={},
            shuffle=False,
        ).partitioners
    except Exception as error:
        raise InputError(
            f"Could not load {settings.name} ({describe(error)[:400]}). Check the name, "
            "data.subset and the network, or name a copy of your own: data=PATH.",
            code="data.download-failed",
        ) from None
    return splits


def _table(name: str, split: Any) -> Table:
    from fedpeel.data.tables.arrow import arrow_table

    def batches(columns: list[str], rows: int) -> Any:
        return split.select_columns(columns).with_format("arrow").iter(rows)

    return arrow_table(name, split.features.arrow_schema, batches)
