"""A task's own scores, and a codec between a client's update and the server."""

import pytest
import torch
from kit import Tapped, assert_same, go_on, play, tiny, weights

import fedpeel
from fedpeel.experiment import Experiment
from fedpeel.trained import SavedRun
from fedpeel.training.tasks import Supervised
from fedpeel.transport.codecs import Codec
from fedpeel.trees import size_in_bytes


class Brier(Supervised):
    def statistics(self, output, batch):
        gaps = output.softmax(1) - torch.eye(4)[batch.labels]
        return super().statistics(output, batch) | {"squares": gaps.square().sum()}

    def metrics(self, total):
        return super().metrics(total) | {"brier": total["squares"] / total["samples"]}


class Magnitude(Supervised):
    has_classes = False

    def statistics(self, output, batch):
        return {"sum": output.abs().sum()}

    def metrics(self, total):
        return {"magnitude": total["sum"] / total["samples"]}


def test_a_tasks_own_score_is_that_of_the_pooled_predictions():
    from sklearn.metrics import brier_score_loss

    run = play("run", task=Brier, partition="dirichlet", clients=3)
    model, runtime = fedpeel.load("run"), SavedRun("run").site
    batches = [batch for name in runtime.shares for batch in runtime.batches(name, "test")]
    inputs, labels, _ = map(torch.cat, zip(*batches, strict=True))
    shares = model(inputs).softmax(1).detach()
    expected = sum(brier_score_loss(labels == at, shares[:, at]) for at in range(4))
    assert run.score("brier", "post") == pytest.approx(expected, rel=1e-5)
    assert run.accuracy["post"] == pytest.approx(float((shares.argmax(1) == labels).float().mean()))


def test_a_task_without_classes_gets_its_scores_the_distances_and_a_report():
    settings = tiny(task=Magnitude, rounds=1, out="run")
    run = fedpeel.run(quiet=True, **settings | {"analysis.studies": ["attribution", "probes"]})
    assert set(run.layers.stage) == {"pair"}
    assert set(run.metrics.metric) == {"loss", "lr", "delta", "samples", "magnitude"}
    assert f"{run.score('magnitude', 'post'):.4g}" in (run.path / "report.html").read_text("utf-8")


class Halves(Codec):
    """The change in fp16, with error feedback."""

    def encode(self, update, received, state):
        change = {
            name: tensor - received["weights"][name] + state.get(name, 0)
            for name, tensor in update["weights"].items()
        }
        state |= {name: each - each.half().float() for name, each in change.items()}
        return {name: each.half() for name, each in change.items()}

    def decode(self, encoded, sent):
        return {
            "weights": {name: sent["weights"][name] + encoded[name].float() for name in encoded}
        }


def test_a_codec_is_what_travels_and_its_residual_survives_a_resume(monkeypatch):
    plain = play("plain", rounds=1)
    monkeypatch.setattr(Experiment, "codec", Halves())
    first = play("first", tapped := Tapped(), rounds=1)
    assert {each.dtype for _, _, up in tapped.exchanges for each in up.values()} == {torch.half}
    assert first.summary["bytes_up"] == sum(size_in_bytes(up) for _, _, up in tapped.exchanges)
    assert first.summary["bytes_up"] <= plain.summary["bytes_up"] / 2
    torch.testing.assert_close(weights(first), weights(plain), atol=2e-3, rtol=1e-3)
    unbroken = play("unbroken", rounds=3)
    assert_same(go_on("first", rounds=3), unbroken)

    class Forgetful(Halves):
        def encode(self, update, received, state):
            return super().encode(update, received, {})

    monkeypatch.setattr(Experiment, "codec", Forgetful())
    assert not weights(play("forgetful"))["head.weight"].equal(weights(unbroken)["head.weight"])


def test_what_a_codec_cannot_decode_is_rejected(monkeypatch):
    class Broken(Codec):
        def decode(self, encoded, sent):
            raise ValueError("the frame is cut short")

    monkeypatch.setattr(Experiment, "codec", Broken())
    with pytest.raises(fedpeel.RunError, match="rejected: the frame is cut short"):
        play("run")
