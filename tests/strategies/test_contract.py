"""The contract suite, over the whole registry."""

import pytest
import torch
from kit import TOYS, play

from fedpeel import RunError, Strategy, testing
from fedpeel.strategies import STRATEGIES
from fedpeel.testing.device import stand_in_device
from fedpeel.testing.graphs import stand_in_graphs
from fedpeel.testing.grids import Losing

CASES = {name: name for name in STRATEGIES.entries} | {
    "census": f"{TOYS}:Census",
    "fedar": {"name": "fedar", "encoder": "random", "size": 32},
    "fedtsp": {"name": "fedtsp", "encoder": "random"},
    "fedtgp": {"name": "fedtgp", "server-epochs": 20},
    "fedgen": {"name": "fedgen", "server-steps": 10},
    "fedlsa": {"name": "fedlsa", "server-steps": 20},
    "fedbabu": {"name": "fedbabu", "tuning-epochs": 1},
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


class Test_peel(testing.StrategyContract):
    strategy = "peel"

    def test_what_stays_with_a_client_is_in_no_message(self, usual, tapped):
        """Its own network is a copy of what it uploaded, so only the gate is private."""
        assert {key for _, _, up in tapped.exchanges for key in up} == {"weights", "home"}
        assert not any("gate" in name for _, _, up in tapped.exchanges for name in up["weights"])


@pytest.mark.parametrize("name", CASES)
def test_every_step_can_be_replayed_on_a_device(name):
    """The model is not built in, so the run itself checks each kind of step against eager ones."""
    small = {"data.limit": 14, "partition": "iid", "clients": 1, "rounds": 2, "batch-size": 2}
    small |= {"evaluate.every": 2, "analysis.every": 0, "model": f"{TOYS}:speck"}
    small |= {"data.limit": 28, "clients": 2} if name == "flower" else {}  # it waits for two
    with stand_in_device() as device, stand_in_graphs(device) as counts:
        run = play("run", strategy=CASES[name], device=device, **small)
    assert (set(run.clients.status), run.summary["notes"]) == ({"ok"}, [])
    assert counts["replays"] >= 6


def test_the_analysis_and_the_studies_keep_their_tensors_on_one_device():
    small = {"data.limit": 32, "partition": "iid", "clients": 2, "rounds": 1}
    with stand_in_device() as device:
        run = play("run", device=device, analysis={"studies": ["attribution", "training"]}, **small)
    assert set(run.layers.stage) == {"pre", "post", "pair"}
    assert "restored-block" in set(run.metrics.metric)


def test_the_stand_in_device_catches_a_tensor_that_is_left_on_the_cpu():
    class Careless(Strategy):
        def loss(self, step):
            return step.task_loss + 0.1 * (step.output - torch.ones(4)).square().mean()

    with stand_in_device() as device, pytest.raises(RunError, match="lazy"):
        play("run", strategy=Careless, device=device, rounds=1, **{"data.limit": 32})
