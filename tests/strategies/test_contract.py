"""The contract suite, over the whole registry."""

from typing import ClassVar

import pytest
import torch
from graphs import stand_in_graphs
from kit import TOYS, play

from fedpeel import Layers, Payload, RunError, Strategy, precision, testing
from fedpeel.strategies import STRATEGIES
from fedpeel.testing.device import stand_in_device
from fedpeel.testing.grids import Lossy, Tapped

CASES = {name: name for name in STRATEGIES.entries} | {
    "census": f"{TOYS}:Census",
    "fedar": {"name": "fedar", "encoder": "random", "size": 32},
    "fedtsp": {"name": "fedtsp", "encoder": "random"},
    "fedtgp": {"name": "fedtgp", "server-epochs": 20},
    "fedgen": {"name": "fedgen", "server-steps": 10},
    "fedlsa": {"name": "fedlsa", "server-steps": 20},
    "fedavg-ft": {"name": "fedavg-ft", "adapt": {"name": "fine-tune", "epochs": 2}},
    "fedbabu": {"name": "fedbabu", "tuning-epochs": 1},
    "recalibrate": {"name": "fedavg", "adapt": "recalibrate"},
    "prior": {"name": "fedavg", "adapt": "prior"},
    "average": {"name": "fedavg", "adapt": "average"},
    "auto": {"name": "auto", "validation-rounds": 1},
    "flower": {"name": "flwr.serverapp.strategy:FedAdam", "eta": 0.05, "private": "norm"},
}


class Contract(testing.StrategyContract):
    _network = f"{TOYS}:shallow"
    tasks = ("regression", "multilabel", "segmentation")


for name, strategy in CASES.items():
    title = f"Test_{name.replace('-', '_')}"
    globals()[title] = type(title, (Contract,), {"strategy": strategy})


class Test_fdse(Contract):
    strategy = "fdse"
    settings: ClassVar = {"lr": 0.1}  # it has twice the layers


class Test_centralized(Contract):
    strategy = "centralized"

    def test_a_rejected_reply_leaves_no_trace(self, play):
        with pytest.raises(RunError, match="usable answers from 0 of 1 clients"):
            play(Lossy("reply"))


@pytest.mark.parametrize("name", CASES)
def test_its_loss_is_split_into_causes(name):
    small = {"data.limit": 48, "rounds": 1, "model": f"{TOYS}:shallow", "analysis.clients": 1}
    run = play("run", strategy=CASES[name], **small | {"analysis.studies": ["attribution"]})
    parts = run.metrics.query("metric == 'lost-part'").set_index("item").value
    assert parts.pop("everything") == pytest.approx(parts.sum())
    assert not [note for note in run.summary["notes"] if "not studied" in note]


LEAKS = {
    "renamed": lambda c: c.model.head.weight,
    "a vector": lambda c: c.model.head.bias,
    "transposed": lambda c: c.model.head.weight.T,
    "among other values": lambda c: torch.cat([torch.randn(5), c.model.head.weight.flatten()]),
    "scaled and rounded": lambda c: (3 * c.model.head.weight + 1).half(),
    "state": lambda c: c.state["secret"],
    "last round's state": lambda c: c.state["earlier"],
    "a sample": lambda c: next(iter(c.data)).inputs[0],
    "samples as pixels": lambda c: (next(iter(c.data)).inputs * 20 + 128).round().byte(),
}


class Leaking(Strategy):
    private: Layers = ("head",)
    leak: str = ""
    hook: str = "train"

    def round(self, server):
        server.ask(self.first)
        super().round(server)

    def first(self, client):
        client.state |= {"earlier": client.state.get("secret", torch.zeros(8))}
        client.state |= {"secret": torch.rand(8)}
        return {"note": LEAKS[self.leak](client)} if self.hook == "first" else {}

    def train(self, client):
        update = super().train(client)
        client.state.pop("earlier") if self.leak != "last round's state" else None
        if self.hook == "weights":
            update["weights"]["fc1.weight"].view(-1)[:48] = LEAKS[self.leak](client).flatten().data
        elif self.hook == "train" and self.leak:
            update["note"] = LEAKS[self.leak](client)
        return update


def check_privacy(strategy):
    tapped = Tapped()
    run = play(
        "run", tapped, strategy=strategy, rounds=2, **{"data.limit": 48, "analysis.every": 0}
    )
    testing.StrategyContract().test_what_stays_with_a_client_is_in_no_message(run, tapped)


@pytest.mark.parametrize(
    ("leak", "hook"),
    [*((leak, "train") for leak in LEAKS), ("a sample", "first"), ("renamed", "weights")],
)
def test_the_privacy_check_catches_a_strategy_that_leaks(leak, hook):
    what = (
        "a sample of" if "sample" in leak else "state/" if "state" in leak else "modules/model/head"
    )
    with pytest.raises(AssertionError, match=f"Sent: {what}"):
        check_privacy(Leaking(leak=leak, hook=hook))


class Declaring(Leaking):
    payload = Payload(keys=("note",), state=("secret",))


@pytest.mark.parametrize("strategy", [Leaking(), Declaring(leak="state")])
def test_the_privacy_check_passes_what_is_kept_or_declared(strategy):
    check_privacy(strategy)


@pytest.fixture
def no_float64():
    """The stand-in device then refuses it, as Apple's does."""
    precision.WITHOUT_FLOAT64.add("lazy")
    yield
    precision.WITHOUT_FLOAT64.remove("lazy")


@pytest.mark.usefixtures("no_float64")
def test_the_stand_in_device_can_refuse_float64():
    with stand_in_device() as device, pytest.raises(TypeError, match="float64"):
        torch.ones(2, device=device).double()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("no_float64")
def test_every_step_can_be_replayed_on_a_device(name):
    """The model is not built in, so the run itself checks each kind of step against eager ones."""
    small = {"data.limit": 14, "partition": "iid", "clients": 1, "rounds": 2, "batch-size": 2}
    small |= {"evaluate.every": 2, "analysis.every": 0, "model": f"{TOYS}:speck"}
    small |= {"data.limit": 28, "clients": 2} if name == "flower" else {}  # it waits for two
    with stand_in_device() as device, stand_in_graphs(device) as counts:
        run = play("run", strategy=CASES[name], device=device, **small)
    assert (set(run.clients.status), run.summary["notes"]) == ({"ok"}, [])
    assert counts["replays"] >= 6


@pytest.mark.usefixtures("no_float64")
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
