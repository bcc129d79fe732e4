"""Only the validation split makes choices."""

import cohorts
import pytest
from kit import bits, go_on, manifest, play, same_tensors, weights
from toys import pictures

from fedpeel.report import views
from fedpeel.testing import harness

NOISY = {"data.validation": 0.2, "rounds": 12, "lr": 0.3, "analysis.every": 0}


def honest():
    return {"train": pictures(120), "test": pictures(60, seed=1)}


def relabelled():
    parts = honest()
    return parts | {"test": [(x, (label + 1) % 4, domain) for x, label, domain in parts["test"]]}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return play(tmp_path_factory.mktemp("whole"), data=honest, **NOISY)


def test_the_best_round_is_the_first_with_the_highest_validation_score(whole):
    curve = views.pooled(whole, "accuracy", "validation").post
    assert whole.summary["best"]["round"] == curve.idxmax() < 12
    assert whole.summary["model_round"] == 12
    assert set(whole.clients.train_samples) == {32}


def test_keep_best_leaves_that_rounds_models_and_the_last_rounds_headline():
    settings = NOISY | {"data": honest, "strategy": "fedper"}
    kept = play("kept", keep="best", **settings)
    best = kept.summary["best"]["round"]
    short = play("short", **settings | {"rounds": best})
    assert best < kept.summary["rounds"] == 12
    assert same_tensors(weights(kept), weights(short))
    assert manifest(kept)["exports"] == manifest(short)["exports"]
    assert kept.accuracy["post"] == views.pooled(kept, "accuracy").post[12]


def test_patience_stops_the_run_and_more_of_it_goes_on(whole):
    curve = views.pooled(whole, "accuracy", "validation").post
    expected = next(round for round in curve.index if round - curve.loc[:round].idxmax() >= 2)
    run = play("run", data=honest, patience=2, **NOISY)
    assert (run.summary["rounds"], run.summary["status"]) == (expected, "finished")
    assert run.summary["model_round"] == expected - 2
    assert run.score("accuracy", "post", "validation") == curve[expected - 2]
    assert bits(go_on("run", patience=99))[0] == bits(whole)[0]


def test_changing_the_test_labels_changes_no_choice():
    runs = [
        play(data.__name__, data=data, patience=3, keep="best", **NOISY)
        for data in (honest, relabelled)
    ]
    assert runs[0].accuracy != runs[1].accuracy
    assert runs[0].summary["best"]["round"] == runs[1].summary["best"]["round"]
    assert runs[0].summary["rounds"] == runs[1].summary["rounds"] < 12
    assert bits(runs[0]) == bits(runs[1])


def test_the_partition_has_a_seed_of_its_own():
    def holdings(out, **settings):
        return play(out, partition="dirichlet", rounds=1, clients=4, **settings).partition

    first = holdings("first", seed=1)
    assert first.equals(holdings("same", seed=2, **{"partition.seed": 1}))
    assert not first.equals(holdings("other", seed=2))


def test_a_small_table_trains_until_its_loss_levels_off_unless_rounds_are_given():
    keys = cohorts.settings(cohorts.cohort(150), **{"analysis.every": 500, "analysis.studies": []})
    run = harness.play(keys | {"out": "run"})
    losses = run.metrics.query("metric == 'loss'").value.to_numpy()
    falls = 1 - losses[1:] / losses[:-1]
    assert len(losses) >= 10
    assert (falls[7:-2] >= 0.01).all()
    assert falls[-2] < 0.01
    assert set(run.layers["round"]) == {len(losses)}
    assert go_on("run", rounds=len(losses) + 5).summary["rounds"] == len(losses) + 5
    assert harness.play(keys | {"out": "rate", "lr": 0.01}).summary["rounds"] == 10
