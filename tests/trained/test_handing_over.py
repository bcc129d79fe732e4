"""The model that is handed over is the one whose score was reported."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from files import saved
from kit import go_on, play, raises
from sklearn import metrics

import fedpeel
from fedpeel.report import findings

pytestmark = pytest.mark.usefixtures("undrawn")
BRIEF = {"data": "rows.csv", "model": "mlp", "model.widths": [8], "clients": 2, "analysis.every": 0}


def table(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(50, 10, (rows, 5)).round(2), columns=["Age", *"bcde"])
    frame["ward"] = rng.choice(["Day", "Night", ""], rows)
    frame["label"] = np.where(frame.Age + rng.normal(0, 9, rows) > 60, "died", "survived")
    return frame.assign(b=frame.b.mask(frame.index % 7 == 0), visit_id=frame.index + 7000)


def trained(out="run", frame=None, **settings):
    saved(table() if frame is None else frame, "rows.csv")
    return play(out, **BRIEF | settings)


def test_an_onnx_file_takes_the_raw_columns_by_name(call):
    trained()
    assert call("export", "run", "out=raw.onnx")[0] == 0
    rows = table(seed=1).assign(ward=lambda rows: rows.ward.mask(rows.index == 0, "Other"))
    session = onnxruntime.InferenceSession("raw.onnx")
    columns = {name.lower(): rows[name].to_numpy() for name in ["Age", *"bcde", "ward"]}
    wanted = fedpeel.load("run").probabilities(rows).numpy()
    assert session.run(None, columns)[0] == pytest.approx(wanted, abs=1e-5)
    assert call("export", "run", "out=vector.onnx", "prepared=true")[0] == 0
    assert [at.name for at in onnxruntime.InferenceSession("vector.onnx").get_inputs()] == ["input"]


def test_predictions_keep_the_ids_and_the_classes_and_flag_unusual_values(call):
    trained(frame=table().assign(label=lambda rows: rows.label.map({"died": 1, "survived": -1})))
    new = table(4).assign(Age=[50, 600, 40, 20])
    warned = call("predict", "run", saved(new, "new.csv"), "out=found.csv")[2]
    found = pd.read_csv("found.csv", keep_default_na=False)
    assert (list(found.visit_id), list(found.unusual)) == (list(new.visit_id), ["", "age", "", ""])
    assert list(found["class"])[2:] == [-1, -1]
    assert "`age` in 1 row" in warned
    with pytest.warns(UserWarning, match="`age` in 1 row"):
        fedpeel.load("run").predict(new)


def test_evaluate_leaves_out_the_rows_that_the_run_trained_on(call):
    run = trained()
    for file in ("rows.csv", saved(table()[::-1], "reversed.csv")):
        _, said, _ = call("evaluate", "run", f"data={file}")
        row = next(line.split() for line in said.splitlines() if line.startswith("all"))
        assert row[1:3] == ["50", f"{run.accuracy['post']:.1%}"]
    assert "200 samples" in call("evaluate", "run", f"data={saved(table(seed=1), 'new.csv')}")[1]


def test_init_keeps_the_earlier_runs_scaling_also_after_a_resume():
    trained("first")
    older = table(400, seed=1).query("Age > 55")
    trained("second", older, init="first", lr=1e-12, rounds=1)
    go_on("second", rounds=2)
    first, second = (fedpeel.load(name).probabilities(older) for name in ("first", "second"))
    assert second.numpy() == pytest.approx(first.numpy(), abs=1e-6)
    with raises("model.init-mismatch", "c, f"):
        trained("third", table().rename(columns={"c": "f"}), init="first")


def test_patience_hands_over_the_best_round_and_reports_its_score():
    run = trained(patience=3, rounds=30, lr=0.5, **{"data.validation": 0.3})
    summary = run.summary
    assert summary["model_round"] == summary["best"]["round"] == summary["rounds"] - 3
    assert summary["scores"] == summary["best"]["scores"] != summary["last_scores"]
    final = run.metrics.query("stage == 'final' and split == 'test' and client == ''")
    assert final.set_index("metric").value["auroc"] == run.score("auroc", "post")
    assert findings.of(run)[0].startswith(f"Round {summary['model_round']} scored best")


@pytest.mark.parametrize(("keys", "event"), [({}, "died"), ({"event": "survived"}, "survived")])
def test_auprc_is_that_of_the_event(keys, event):
    frame = table().assign(split=["train", "test"] * 100)
    run, test = trained(frame=frame, **keys), frame[1::2]
    model = fedpeel.load("run")
    risks = model.probabilities(test)[:, model.classes.index(event)]
    wanted = metrics.average_precision_score(test.label == event, risks)
    assert (run.settings["event"], run.score("auprc", "post")) == (
        event,
        pytest.approx(wanted, abs=0.01),
    )


def test_targets_far_from_0_are_scored_and_predicted_as_those_near_it():
    near = table().assign(label=lambda rows: rows.Age / 4)
    runs = [
        trained(out, near.assign(label=near.label + shift), task="regression")
        for out, shift in (("near", 0), ("far", 1e8))
    ]
    assert runs[1].score("r2", "post") == pytest.approx(runs[0].score("r2", "post"), abs=1e-4)
    first, second = (np.array(fedpeel.load(run.path).predict(near)) for run in runs)
    assert second - 1e8 == pytest.approx(first, abs=1e-3)


def test_new_rows_of_a_site_are_converted_as_its_training_rows_were(call):
    clean = table().assign(site=["north", "south"] * 100)
    mixed = clean.assign(Age=clean.Age.mask(clean.site == "south", 4 * clean.Age))
    trained("clean", clean)
    trained("run", mixed, **{"data.scale": "south/age:0.25"})
    wanted = fedpeel.load("clean").probabilities(clean).numpy()
    assert fedpeel.load("run").probabilities(mixed).numpy() == pytest.approx(wanted, abs=1e-6)
    call("predict", "run", saved(mixed[1::2].drop(columns="site"), "south.csv"), "out=found.csv")
    assert pd.read_csv("found.csv")["p(died)"].to_numpy() == pytest.approx(
        wanted[1::2, 0], abs=1e-4
    )
