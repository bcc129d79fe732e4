"""The contract suite, over the whole registry."""

import pytest
from kit import TOYS

from fedpeel import RunError, testing
from fedpeel.strategies import STRATEGIES
from fedpeel.testing.grids import Losing

CASES = {name: name for name in STRATEGIES.entries} | {
    "census": f"{TOYS}:Census",
    "fedar": {"name": "fedar", "encoder": "random", "size": 32},
    "recalibrate": {"name": "fedavg", "adapt": "recalibrate"},
    "flower": {"name": "flwr.serverapp.strategy:FedAdam", "eta": 0.05, "private": "norm"},
}

for name, strategy in CASES.items():
    title = f"Test_{name.replace('-', '_')}"
    globals()[title] = type(title, (testing.StrategyContract,), {"strategy": strategy})


class Test_centralized(testing.StrategyContract):
    strategy = "centralized"

    def test_a_rejected_reply_leaves_no_trace(self, play):
        with pytest.raises(RunError, match="usable answers from 0 of 1 clients"):
            play(Losing("reply"))
