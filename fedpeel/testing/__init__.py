"""The tests that every built-in strategy passes, for your own. They need pytest.

class TestMyMethod(StrategyContract):
    strategy = MyMethod
"""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedpeel.testing.contract import StrategyContract

__all__ = ["StrategyContract"]

if pytest := sys.modules.get("pytest"):
    pytest.register_assert_rewrite("fedpeel.testing.contract", "fedpeel.testing.harness")


def __getattr__(name: str) -> Any:
    """The toys and stand-ins beside it serve benchmarks too, where pytest may be missing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fedpeel.testing.contract import StrategyContract

    return StrategyContract
