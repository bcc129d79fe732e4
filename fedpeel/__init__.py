"""Federated learning on Flower that shows what aggregation does to every layer of a model."""

import importlib
from typing import TYPE_CHECKING, Any

from fedpeel.version import __version__ as __version__

if TYPE_CHECKING:
    from fedpeel.api import resume, run
    from fedpeel.comparison.running import Comparison, compare
    from fedpeel.errors import InputError, RunError
    from fedpeel.models import Layers, Models
    from fedpeel.runs.exhibits import Exhibit, Panel
    from fedpeel.runs.reader import Run
    from fedpeel.runs.results import RoundResult
    from fedpeel.strategies.base import Strategy
    from fedpeel.strategies.rules import Rule
    from fedpeel.strategies.server import Server, Update
    from fedpeel.trained import Classifier, load
    from fedpeel.training.client import Client, Profile, Step
    from fedpeel.trees import Tree

__all__ = [
    "Classifier",
    "Client",
    "Comparison",
    "Exhibit",
    "InputError",
    "Layers",
    "Models",
    "Panel",
    "Profile",
    "RoundResult",
    "Rule",
    "Run",
    "RunError",
    "Server",
    "Step",
    "Strategy",
    "Tree",
    "Update",
    "compare",
    "load",
    "resume",
    "run",
]

# Imported on first use, so that `fedpeel --help` does not wait for torch.
_HOMES = {
    "api": ("resume", "run"),
    "comparison.running": ("Comparison", "compare"),
    "errors": ("InputError", "RunError"),
    "models": ("Layers", "Models"),
    "runs.exhibits": ("Exhibit", "Panel"),
    "runs.reader": ("Run",),
    "runs.results": ("RoundResult",),
    "strategies.base": ("Strategy",),
    "strategies.rules": ("Rule",),
    "strategies.server": ("Server", "Update"),
    "trained": ("Classifier", "load"),
    "training.client": ("Client", "Profile", "Step"),
    "trees": ("Tree",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
