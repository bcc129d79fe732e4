"""On which clients a score is measured, and what is said of it."""

import numpy as np
import pytest
import torch
from kit import bits, play, tiny
from scipy.stats import binomtest
from sklearn import metrics

import fedpeel
from fedpeel.report import findings, views
from fedpeel.report.largest_class import largest_class_score
from fedpeel.trained import SavedRun

SKEWED = {"partition": "pathological", "clients": 8, "analysis.every": 0}


def answers(run, model_of):
    """Whether each test sample of each client is right."""
    site = SavedRun(run.path).site
    batches = ((name, batch) for name in site.shares for batch in site.batches(name, "test"))
    return torch.cat([model_of(name)(x).argmax(1) == y for name, (x, y, _) in batches])


@pytest.mark.parametrize("some", [{"fraction": 0.25}, {"client_dropout": 0.7, "seed": 1}])
@pytest.mark.parametrize("strategy", ["fedavg", "fedper"])
def test_the_last_round_scores_all_clients_though_some_never_trained(strategy, some):
    run = play("run", strategy=strategy, rounds=2, **SKEWED, **some)
    trained = run.clients.query("status == 'ok'")
    assert trained.client.nunique() < 8
    right = answers(run, lambda name: fedpeel.load(run.path, client=name))
    assert run.accuracy["post"] == pytest.approx(float(right.double().mean()))
    last = trained.query("round == 2")
    assert views.coverage(run).post.tolist() == [len(trained) - len(last), 8]
    for found, stage in zip(views.last_pair(run, "accuracy"), ("pre", "post"), strict=True):
        assert found == pytest.approx(
            np.average(last[f"accuracy_{stage}"], None, last.test_samples)
        )
    assert "over all 8 clients" in findings.of(run)[0]
    assert f"on the {len(last)} clients that trained" in findings.of(run)[1]


@pytest.mark.parametrize("reason", [{"data.validation": 0.2}, {"evaluate.all-clients": True}])
def test_every_round_that_a_choice_may_rest_on_scores_all_clients(reason):
    assert views.coverage(play("run", fraction=0.25, **SKEWED, **reason)).post.tolist() == [8] * 3


def test_scoring_all_clients_changes_no_bit():
    settings = SKEWED | {"fraction": 0.25, "strategy": "fedavg-ft"}
    everybody = play("all", **settings, **{"evaluate.all-clients": True})
    assert bits(everybody) == bits(play("some", **settings))


def test_a_curve_of_some_clients_says_so_in_the_terminal(capsys):
    fedpeel.run(**tiny(fraction=0.25, rounds=2, **SKEWED))
    assert "2 of 8 clients" in next(
        at for at in capsys.readouterr().out.splitlines() if "1/2" in at
    )


def test_a_comparison_scores_all_clients_throughout_and_shows_no_partial_pre():
    sweep = tiny(strategy=["fedavg", "fedper"], fraction=0.25, run_reports=False, **SKEWED)
    comparison = fedpeel.compare(**sweep)
    assert {count for run in comparison.runs for count in views.coverage(run).post} == {8}
    assert comparison.table.pre_mean.isna().all()


class Kept(fedpeel.Strategy):
    def train(self, client):
        update = super().train(client)
        torch.save(client.model.state_dict(), f"{client.who.name}.pt")
        return update


def test_the_change_is_tested_on_the_samples_that_changed():
    run = play("run", strategy=Kept, rounds=1, epochs=3, **SKEWED)

    def pre_model(name):
        model = SavedRun(run.path).network()
        model.load_state_dict(torch.load(f"{name}.pt"))
        return model

    pre, post = answers(run, pre_model), answers(run, lambda _: fedpeel.load(run.path))
    gained, lost = int((post > pre).sum()), int((post < pre).sum())
    pair = run.metrics.query("stage == 'pair'").set_index("metric").value
    assert (pair.gained, pair.lost, pair.samples) == (gained, lost, len(pre))
    assert f"p = {binomtest(lost, gained + lost).pvalue:.2g})" in findings.of(run)[0]


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_the_score_of_each_clients_largest_class_is_scikit_learns_and_is_said():
    run = play("run", partition="dirichlet", clients=3, rounds=1, lr=1e-6, **{"analysis.every": 0})
    site, true, given = SavedRun(run.path).site, [], []
    for name in site.shares:
        true += site.batches(name, "test").labels.tolist()
        largest = int(site.batches(name, "train").labels.bincount().argmax())
        given += [largest] * (len(true) - len(given))
    expected = {
        "accuracy": metrics.accuracy_score(true, given),
        "balanced-accuracy": metrics.balanced_accuracy_score(true, given),
        "macro-f1": metrics.f1_score(true, given, average="macro"),
        "auroc": metrics.roc_auc_score(true, np.eye(4)[given], multi_class="ovr"),
    }
    assert {name: largest_class_score(run, name) for name in expected} == pytest.approx(expected)
    said = "no better than answering with each client's largest class, whose accuracy is "
    assert f"{said}{expected['accuracy']:.1%}" in " ".join(findings.of(run))
    assert "largest class" not in " ".join(findings.of(play("learns")))
