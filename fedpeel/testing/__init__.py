"""The tests that every built-in strategy passes, for your own. They need pytest.

class TestMyMethod(StrategyContract):
    strategy = MyMethod
"""

import pytest

pytest.register_assert_rewrite("fedpeel.testing.contract", "fedpeel.testing.playing")

from fedpeel.testing.contract import StrategyContract  # noqa: E402

__all__ = ["StrategyContract"]
