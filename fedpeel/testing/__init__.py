"""The tests that every built-in strategy passes, to run on your own. They need pytest.

Example:
    >>> class TestMyMethod(StrategyContract):
    ...     strategy = MyMethod
"""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedpeel.testing.contract import StrategyContract

__all__ = ["StrategyContract"]

if pytest := sys.modules.get("pytest"):
    pytest.register_assert_rewrite("fedpeel.testing.contract", "fedpeel.testing.harness")


def __getattr__(name: str) -> Any:
    """Import `StrategyContract` lazily, since benchmarks use this package without pytest."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fedpeel.testing.contract import StrategyContract

    return StrategyContract
