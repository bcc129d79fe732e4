"""The readers of other projects' data, which live in `fedpeel.integrations`.

They build on this package, so it names them here and imports each only when it is needed.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

_FUNCTIONS = {
    "hub": "hub.data:from_hub",
    "flower-partitioner": "hub.partitioners:partition_for",
    "torchvision": "benchmarks.downloads:from_torchvision",
    "benchmark": "benchmarks.layouts:recognised",
    "pfllib": "benchmarks.pfllib:pickled_arrays",
}


def integration(name: str) -> Callable[..., Any]:
    """Import and return the function of this integration."""
    function: Callable[..., Any] = resolve_name(f"fedpeel.integrations.{_FUNCTIONS[name]}")
    return function
