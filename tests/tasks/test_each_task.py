"""Each task, from its files to its report, its commands and its sites."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from kit import assert_same, bits, go_on, play, raises, tiny, weights
from PIL import Image
from sites import APP, Private, Sites
from sklearn import metrics
from torch.nn import functional

import fedpeel
from fedpeel import InputError
from fedpeel.report import findings
from fedpeel.tasks.batch import Batch
from fedpeel.testing import harness
from fedpeel.testing.device import stand_in_device
from fedpeel.training.augmentation import augmented

SITES = ("east", "west")
TASKS = {"regression": "r2", "multilabel": "auroc", "segmentation": "dice"}


def write(task):
    """Write two sites' files, and return the settings. Only the west has `c` and 200."""
    rng = np.random.default_rng(0)
    for at, site in enumerate(SITES):
        Path("set", site).mkdir(parents=True)
        if task == "segmentation":
            for row, mask in enumerate(100 * rng.integers(2 + at, size=(20, 4, 4), dtype=np.uint8)):
                for kind, noise in (("images", rng.integers(30, size=(16, 16))), ("masks", 0)):
                    Path("set", site, kind).mkdir(exist_ok=True)
                    picture = mask.repeat(4, 0).repeat(4, 1) + noise
                    Image.fromarray(picture.astype(np.uint8)).save(f"set/{site}/{kind}/{row}.png")
            continue
        x = rng.normal(size=(80, 3))
        labels = ["|".join(np.array([*"abc"])[: 2 + at][row[: 2 + at] > 0]) for row in x]
        target = 500 + 20 * at + 40 * x[:, 0] if task == "regression" else labels
        rows = pd.DataFrame(x, columns=[*"uvw"]).assign(target=target)
        rows.to_csv(f"set/{site}/rows.csv", index=False)
    model = {"model": "unet", "model.widths": [6, 6], "data.size": 8, "batch-size": 4, "lr": 0.3}
    table = {"model": "mlp", "model.widths": [16, 8], "lr": 0.2, "data.features": [*"uvw"]}
    return {"task": task, "data": "set", "epochs": 3} | (model if task == "segmentation" else table)


def independently(task, model):
    """Return the headline score on all files, computed with `predict` and scikit-learn."""
    if task == "segmentation":
        files = sorted(Path("set").glob("*/images/*"))
        truth = [np.array(Image.open(str(at).replace("images", "masks")))[::2, ::2] for at in files]
        pair = np.ravel(truth), np.ravel(model.predict(files))
        return metrics.f1_score(*pair, labels=[100, 200], average="macro")
    rows = pd.concat(map(pd.read_csv, sorted(Path("set").glob("*/rows.csv"))))
    if task == "regression":
        return metrics.r2_score(rows.target, model.predict(rows))
    return metrics.roc_auc_score(rows.target.str.get_dummies(), model.probabilities(rows))


@pytest.mark.parametrize("task", TASKS)
def test_a_run_is_studied_reported_evaluated_exported_and_predicts(task, call, undrawn):
    studies = ["attribution", "probes", "tsne", "training"]
    run, metric = play("run", **write(task), analysis={"studies": studies, "every": 3}), TASKS[task]
    assert (run.summary["notes"], next(iter(run.summary["scores"]["test"]["post"]))) == ([], metric)
    assert {"within_variance", "alignment", "probe"} <= set(run.layers.dropna().metric)
    parts = run.metrics.query("metric == 'lost-part'").set_index("item").value
    assert parts.pop("everything") == pytest.approx(parts.sum())
    assert "class prior" not in parts
    assert f"{metric} from" in findings.of(run)[0]
    assert call("report", "run")[0] == 0
    assert Path("run/report.html").read_text().count("accuracy") <= 1  # only the probe has one

    model = fedpeel.load("run")
    wanted = independently(task, model)
    status, said, _ = call("evaluate", "run", "data=set", "split=all")
    assert (status, wanted > 0.6) == (0, True)
    row = next(line for line in said.splitlines() if line.startswith("all")).split()
    assert float(row[2].strip("%")) == pytest.approx(100 * wanted, abs=0.11)

    assert call("export", "run", "prepared=true", "out=m.onnx")[0] == 0
    session = onnxruntime.InferenceSession("m.onnx")
    if task == "segmentation":
        samples = inputs = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    else:
        inputs = model.prepare(samples := pd.read_csv("set/east/rows.csv")).numpy()
    ours = model.predict(samples) if task == "regression" else model.probabilities(samples)
    theirs = session.run(None, {"input": inputs})[0]
    np.testing.assert_allclose(theirs.ravel(), np.ravel(ours), rtol=1e-4, atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["preparation"])["target"]
    assert call("probe", "run")[0] == 2
    assert_predict_writes_what_the_model_predicts(task, model, call)


def assert_predict_writes_what_the_model_predicts(task, model, call):
    if task == "segmentation":
        assert call("predict", "run", "set/east/images", "set/west/images", "out=found")[0] == 0
        assert len(pd.read_csv("found/masks.csv")) == len([*Path("found").glob("*.png")]) == 40
        (wanted,) = model.predict("set/west/images/3.png")
        assert np.array_equal(Image.open("found/3-2.png"), wanted.repeat(2, 0).repeat(2, 1))
        return
    table = pd.read_csv(io.StringIO(call("predict", "run", "set/west/rows.csv")[1]))
    wanted = model.predict(pd.read_csv("set/west/rows.csv"))
    if task == "regression":
        assert table["predicted target"].tolist() == pytest.approx(wanted)
    else:
        assert table.labels.fillna("").tolist() == list(map("|".join, wanted))


@pytest.mark.parametrize("task", TASKS)
def test_sites_end_with_the_simulations_weights_and_a_resumed_run_with_its_own(task):
    settings = write(task) | {"analysis.studies": ["restoration"], "rounds": 2, "epochs": 1}
    simulated = play("simulated", **settings)
    deployed = Sites({at: Path("set", at).resolve() for at in SITES}).run_on("deployed", **settings)
    assert bits(deployed)[0]["weights"] == bits(simulated)[0]["weights"]
    assert deployed.summary["scores"] == simulated.summary["scores"]
    assert "restored-block" in set(deployed.metrics.metric)
    settings["analysis.studies"] = []
    assert_same(
        go_on(play("half", **settings | {"rounds": 1}).path, rounds=2), play("whole", **settings)
    )


@pytest.mark.parametrize("task", TASKS)
def test_sites_with_the_default_policy_pool_the_tasks_scores_under_masks(task, call, undrawn):
    settings = write(task) | {"analysis.studies": ["attribution"], "rounds": 1, "data.size": None}
    settings |= {"data.size": 8} if task == "segmentation" else {}
    shutil.copytree("set/west", "set/north")
    APP.mkdir(parents=True)
    (APP / "pyproject.toml").write_text(
        '[tool.flwr.app.components]\nclientapp = "fedpeel.client_app:app"'
    )
    sites = Private({at: Path("set", at).resolve() for at in (*SITES, "north")})
    bare = sites.run_on("bare", **settings)
    masked = sites.run_on("masked", **settings | {"secure-aggregation": True})
    scores = (run.score(TASKS[task], "post") for run in (masked, bare))
    assert next(scores) == pytest.approx(next(scores), abs=0.15)
    assert "lost-part" in set(masked.metrics.metric) - set(bare.metrics.metric)
    assert call("report", "bare")[0] == call("report", "masked")[0] == 0


@pytest.mark.parametrize("task", TASKS)
def test_a_task_keeps_its_tensors_on_one_device(task):
    settings = write(task) | {"rounds": 1, "epochs": 1, "data.limit": 16, "metric": own_score}
    with stand_in_device() as device:
        run = play(
            "run", device=device, analysis={"studies": ["attribution", "restoration"]}, **settings
        )
    assert (set(run.clients.status), run.summary["notes"]) == ({"ok"}, [])
    assert "lost-part" in set(run.metrics.metric)


def own_score(outputs, labels):
    return outputs.mean()


def mae(outputs, labels):
    return metrics.mean_absolute_error(labels, outputs)


mae.lower_is_better = True


@pytest.mark.parametrize(("metric", "name"), [("mae", "mae"), (mae, "mae-own")])
def test_where_lower_is_better_the_lowest_is_chosen_and_marked(metric, name, undrawn):
    settings = write("regression") | {"metric": metric, "data.validation": 0.3, "lr": [1e-5, 0.1]}
    settings |= {"engine": "inline", "threads": 1, "rounds": 3, "analysis.every": 0, "keep": "best"}
    settings |= {"model.widths": 8, "run-reports": False, "strategy": ["fedavg", "local"]}
    fedpeel.compare(**settings, out="all", quiet=True)
    table = pd.read_csv("all/table.csv")
    assert set(table.settings) == {"lr=0.1"}
    assert table.sort_values("post_mean").post_standing.iloc[0] == "lowest"
    assert table.rounds_to_target.notna().all()
    assert f"| **{table.post_mean.min():.4g}** |" in Path("all/table.md").read_text()
    for run in map(fedpeel.Run, Path("all").glob("fedavg*")):
        rows = run.metrics.query("metric == @name and stage == 'post' and domain == ''")
        by_round = rows.query("split == 'validation' and client == ''").set_index("round").value
        assert run.summary["best"]["round"] == by_round.idxmin()
        assert run.score(name, "post") == pytest.approx(run.score("mae", "post"))
        sites = rows.query("split == 'test' and client != '' and round == 3").value
        assert run.score(f"worst-client-{name}", "post") == sites.max()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "fedproto"}, "fedproto needs one class for each sample"),
        ({"strategy.adapt": "prior"}, "adapt=prior needs one class"),
        ({"metric": "accuracy"}, "task=regression has no `accuracy`"),
    ],
)
def test_settings_that_do_not_suit_a_task_are_refused_before_any_work(settings, message):
    with pytest.raises(InputError, match=message):
        play("run", **write("regression") | settings)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("settings", "code", "named"),
    [
        ({"metric": lambda outputs: 0}, "task.metric-failed", "TypeError"),
        ({"metric": lambda outputs, labels: [1, 2]}, "task.metric-failed", "(2,)"),
        ({"data": "demo"}, "data.no-targets", "demo"),
        ({"model": lambda: torch.nn.Linear(3, 2)}, "model.wrong-output", "1 targets"),
    ],
)
def test_code_or_data_that_does_not_suit_a_task_is_refused_before_any_work(settings, code, named):
    usual = write("regression")
    del usual["model.widths"], usual["data.features"]
    with raises(code, named):
        play("run", **usual | settings)
    assert not Path("run").exists()


def test_a_volume_is_segmented_by_the_default_model():
    x = np.random.default_rng(0).normal(size=(24, 5, 6, 7))
    np.savez("a.npz", x=x, y=x > 0.5)
    settings = {"task": "segmentation", "clients": 2, "batch-size": 3, "lr": 0.2, "rounds": 3}
    settings["epochs"] = 4
    flat = {
        key: at for key, at in tiny(data="a.npz", out="run", **settings).items() if key != "model"
    }
    run = harness.play(flat)
    assert weights(run)["head.weight"].ndim == 5
    assert run.score("dice", "post") > 0.5
    assert (fedpeel.load("run").predict(x) == (x > 0.5)).mean() > 0.8  # the background is 0.69


@pytest.mark.parametrize("kind", ["flip", "crop", "rotate"])
def test_a_mask_moves_with_its_image(kind):
    torch.manual_seed(0)
    masks = torch.randint(3, (20, 4, 4)).repeat_interleave(4, 1).repeat_interleave(4, 2)
    images = functional.one_hot(masks).movedim(-1, 1).float()
    moved = augmented(Batch(images, masks, None), (kind,), 3)
    assert moved.inputs.argmax(1).equal(moved.labels)
    assert not moved.labels.equal(masks)


@pytest.mark.parametrize("task", TASKS)
def test_dp_sgd_without_its_noise_and_clipping_is_plain_gradient_descent(task, monkeypatch):
    monkeypatch.setattr("fedpeel.training.noise.GaussianNoise.fill", lambda *_: None)
    settings = write(task) | {"batch-size": 999, "rounds": 1, "model.group-norm": True}
    if task == "segmentation":  # a batch's Dice is not the mean of its samples'
        settings["task.loss"] = "cross-entropy"
    else:  # both runs take the declared scaling from this one
        columns = "".join(f"columns.{name}.range = [-5, 5]\n" for name in "uvw")
        label = "label.range = [300, 700]" if task == "regression" else ""
        Path("study.toml").write_text(f"{columns}label.column = 'target'\n{label}")
        settings |= {"data.schema": "study.toml", "data.features": None}
        settings["init"] = play("start", **settings | {"dp.epsilon": 8}).path
    private = play("private", **settings | {"dp.epsilon": 8, "dp.clip": 1e6})
    torch.testing.assert_close(weights(private), weights(play("plain", **settings)))
