"""A task's own scores."""

import pytest
import torch
from kit import play, tiny

import fedpeel
from fedpeel.tasks import Supervised
from fedpeel.trained import SavedRun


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

    run = play("run", task=Brier, partition="dirichlet", clients=3, analysis={"every": 0})
    model, runtime = fedpeel.load("run"), SavedRun("run").site
    batches = [batch for name in runtime.shares for batch in runtime.batches(name, "test")]
    inputs, labels, _ = map(torch.cat, zip(*batches, strict=True))
    shares = model(inputs).softmax(1).detach()
    expected = sum(brier_score_loss(labels == at, shares[:, at]) for at in range(4))
    assert run.score("brier", "post") == pytest.approx(expected, rel=1e-5)
    assert run.accuracy["post"] == pytest.approx(float((shares.argmax(1) == labels).float().mean()))


def test_a_task_without_classes_gets_its_scores_the_distances_and_a_report(undrawn):
    settings = tiny(task=Magnitude, rounds=1, out="run")
    run = fedpeel.run(quiet=True, **settings | {"analysis.studies": ["attribution", "probes"]})
    assert set(run.layers.stage) == {"pair"}
    assert set(run.metrics.metric) == {"loss", "lr", "delta", "samples", "magnitude"}
    assert f"{run.score('magnitude', 'post'):.4g}" in (run.path / "report.html").read_text("utf-8")
