"""The update pipeline: its order, what it masks, and what a strategy may send through it."""

import pytest
import torch
from kit import play, raises

from fedpeel import Payload, Strategy
from fedpeel.experiment import Experiment
from fedpeel.testing.grids import Tapped
from fedpeel.updates.pipeline import Pipeline, Stage

SMALL = {"data.limit": 48, "rounds": 1, "analysis.every": 0}


class Adding(Stage):
    def send(self, update, sender):
        return {"x": update["x"] + 1}

    def receive(self, payload, sent, left_out):
        return {"x": payload["x"] - 1}


class Doubling(Stage):
    def send(self, update, sender):
        return {"x": update["x"] * 2}

    def receive(self, payload, sent, left_out):
        return {"x": payload["x"] / 2}


def test_the_server_undoes_the_stages_in_the_reverse_order():
    pipeline = Pipeline((Adding(), Doubling()))
    assert pipeline.send({"x": 3}, None) == {"x": 8}
    assert pipeline.receive({"x": 8}, {}, []) == {"x": 3}


@pytest.mark.parametrize(
    ("settings", "stages"),
    [
        ({}, ""),
        ({"dp": {"epsilon": 1}, "compression": "int8"}, "SampleNoise Compress"),
        (
            {"dp": {"epsilon": 1, "level": "client"}, "secure-aggregation": True},
            "Clip ClientNoise Mask",
        ),
        ({"strategy": "local", "secure-aggregation": True}, ""),
    ],
)
def test_the_settings_choose_the_stages(settings, stages):
    found = Experiment.from_table(settings).pipeline.stages
    assert [type(stage).__name__ for stage in found] == stages.split()


class Summing(Strategy):
    shared = None
    uploads = "nothing but a sum"
    aggregates_sums = True

    def train(self, client):
        client.fit()
        fine = torch.tensor([1 + 2.0**-28], dtype=torch.float64)
        return {"fine": fine, "large": torch.tensor([2**25 + 1]), "plain": torch.tensor([0.5])}

    def aggregate(self, server, updates):
        (total,) = updates
        assert [each.dtype for each in total.payload.values()] == [
            torch.float64,
            torch.int64,
            torch.float32,
        ]
        assert total.payload["fine"].item() == 3 + 3 * 2.0**-28
        assert total.payload["large"].item() == 3 * (2**25 + 1)
        server.record("plain", total.payload["plain"].item())


def test_a_strategy_that_sends_tensors_is_masked_whatever_its_description_says():
    run = play("run", tapped := Tapped(), strategy=Summing, secure_aggregation=True, **SMALL)
    assert [list(answer) for _, _, answer in tapped.exchanges] == [["keys"]] * 3
    assert run.metrics.query("metric == 'plain'").value.tolist() == [1.5]


class Pretending(Summing):
    payload = Payload()


def test_a_strategy_that_declares_nothing_cannot_send_anything():
    tapped = Tapped()
    with raises("strategy.undeclared-payload", "fine, large, plain"):
        play("run", tapped, strategy=Pretending, secure_aggregation=True, **SMALL)
    assert not any(reply.payload for reply in tapped.replies)
