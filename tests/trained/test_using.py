import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from kit import play, raises, weights
from PIL import Image
from torch.testing import assert_close
from toys import pictures

import fedpeel
from fedpeel import Run
from fedpeel.trained import SavedRun
from fedpeel.trained.export import export

ROWS = pictures()
X = torch.stack([x for x, _, _ in ROWS])


def write_images(root, rows):
    for at, (x, label, domain) in enumerate(rows):
        folder = Path(root, domain, "wxyz"[label])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = (128 + 35 * x).clamp(0, 255).byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).resize((12, 12)).save(folder / f"{at}.png")


def test_predict_evaluate_export_and_load_agree_on_new_images(call):
    write_images("old", ROWS[:180])
    write_images("new", [row for row in ROWS[180:] if row[1] != 0])  # a site that lacks a class
    play("run", data={"name": "old", "size": 8}, epochs=4)
    shutil.rmtree("old")
    status, out, _ = call("predict", "run", "new")
    rows = list(csv.DictReader(out.splitlines()))
    files, model = [row["input"] for row in rows], fedpeel.load("run")
    assert (status, len(rows), model.classes) == (0, 45, list("wxyz"))
    assert model.predict(files) == [row["class"] for row in rows]
    printed = torch.tensor([[float(row[f"p({name})"]) for name in "wxyz"] for row in rows])
    assert_close(model.probabilities(files), printed, atol=1e-4, rtol=0)

    accuracy = np.mean([Path(row["input"]).parent.name == row["class"] for row in rows])
    assert accuracy > 0.7
    out = call("evaluate", "run", "data=new")[1]
    assert ["all", "45", f"{accuracy:.1%}"] in [line.split()[:3] for line in out.splitlines()]

    assert call("export", "run")[0] == 0
    session = onnxruntime.InferenceSession("run/model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("wxyz")
    pixels = np.stack(
        [Image.open(file).resize((8, 8), Image.Resampling.BILINEAR) for file in files]
    )
    assert_close(torch.tensor(session.run(None, {"input": pixels})[0]), printed, atol=1e-4, rtol=0)
    assert str(Path.cwd().parent).encode() not in Path("run/model.onnx").read_bytes()


def test_a_tables_model_keeps_its_training_statistics(call):
    lines = [
        f"{1000.25 + at // 2 * 2};{'ab'[at % 2]};{'high' if at >= 60 else 'low'}"
        for at in range(120)
    ]
    Path("table.csv").write_text("\n".join(["dose;kind;label", *lines]))
    play("run", data="table.csv", model="mlp", clients=2, epochs=10)
    model = fedpeel.load("run")
    assert model.predict([{"dose": 1003, "kind": "a"}, {"Kind": "b", "Dose": 1117}]) == [
        "low",
        "high",
    ]
    Path("new.csv").write_text("kind,dose\nnew,1118\n")
    status, _, err = call("predict", "run", "new.csv", "out=predicted.csv")
    assert (status, "warning" in err) == (0, True)
    assert Path("predicted.csv").read_text().splitlines()[1].startswith("new.csv:2,high,")


@pytest.mark.parametrize(
    "strategy", ["fedara", "fedfip", "fedproto", {"name": "fedar", "encoder": "random"}], ids=str
)
def test_a_personal_model_exports(call, strategy):
    play("run", strategy=strategy, rounds=2, analysis={"every": 0})
    assert call("export", "run", "client=north", "out=north.onnx")[0] == 0
    (found,) = onnxruntime.InferenceSession("north.onnx").run(None, {"input": X.numpy()})
    expected = fedpeel.load("run", client="north").probabilities(X)
    assert_close(torch.tensor(found), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("strategy", ["fedavg", "ditto", "fedfip"])
def test_the_global_model_scores_what_was_recorded(strategy):
    run = play("run", strategy=strategy, analysis={"every": 0})
    if strategy == "ditto":  # the run's score is that of the clients' own models
        with raises("predict.needs-client", "client=global"):
            fedpeel.load("run")
    model, runtime = fedpeel.load("run", client="global"), SavedRun("run").site
    right = [
        model(x).argmax(1) == y
        for name in runtime.shares
        for x, y, _ in runtime.batches(name, "test")
    ]
    assert float(torch.cat(right).double().mean()) == pytest.approx(run.accuracy["global"])


def test_a_run_loads_after_it_has_moved_and_its_code_is_gone():
    Path("mine.py").write_text("from fedpeel.testing.toys import network\n")
    expected = weights(play("run", model="mine.py:network", rounds=1))
    Path("mine.py").unlink()
    Path("run").rename("moved")
    assert_close(dict(fedpeel.load("moved").network.state_dict()), expected)


@pytest.fixture(scope="module")
def personal(tmp_path_factory):
    """A run that has a model for each client, and no global one."""
    return play(tmp_path_factory.mktemp("fedbn"), strategy="fedbn", rounds=1, analysis={"every": 0})


def test_an_export_does_not_overwrite_a_file(personal):
    Path("taken.onnx").write_text("mine")
    with raises("export.file-exists", "taken.onnx"):
        export(fedpeel.load(personal.path, client="north"), Path("taken.onnx"))
    assert Path("taken.onnx").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict run x.npz", "Choose with client=NAME: east, north, west"),
        ("predict run x.npz client=nort", "Did you mean `north`?"),
        ("predict run absent.npz client=north", "There is no file or folder absent.npz"),
        ("predict run client=north", "Name the files"),
        ("predict . x.npz", "is not a run folder"),
        ("evaluate run client=north", "data=PATH"),
        ("evaluate run data=demo client=north", "The model takes"),
        ("export run clinet=north", "Did you mean `client`?"),
        ("landscape run", "history=1"),
        ("probe run common-test=true", "is for per-client=true"),
        ("probe run epochs=3", "protocol=l-dawa or fine-tune=true"),
        ("probe run labels=2", "less than or equal to 1"),
    ],
)
def test_bad_input_is_named(call, personal, arguments, message):
    shutil.copytree(personal.path, "run")
    status, _, err = call(*arguments.split())
    assert (status, message in err) == (2, True), err


@pytest.mark.usefixtures("undrawn")
def test_probes_cover_label_shares_other_data_and_each_client(call):
    play("run", rounds=4, analysis={"every": 0})
    Path("other.py").write_text(
        "from fedpeel.testing.toys import pictures\n"
        "def halves(): return [(x, y // 2) for x, y, _ in pictures(seed=5)]\n"
    )
    for words in ([], ["data=other.py:halves", "labels=1"], ["per-client=true"], []):
        assert call("probe", "run", *words)[0] == 0
    probes = Run("run").attachment("probes")
    assert [(each.model, each.samples) for each in probes] == [
        *[("global", 180), ("global", 16), ("global", 4), ("global", 180)],
        *[("east", 60), ("north", 60), ("west", 60)],
    ]
    assert all(each.accuracy > each.untrained for each in probes[:4])
    assert "Linear probes of the final model" in Path("run/report.html").read_text("utf-8")


@pytest.mark.usefixtures("undrawn")
def test_the_landscape_has_the_true_loss_and_the_true_path(call):
    """Two earlier models and the last span the plane, so all three lie on it."""
    models = [weights(play(f"run{rounds}", model="mlp", rounds=rounds)) for rounds in (2, 4)]
    play("run", model="mlp", rounds=4, history=2)
    assert call("landscape", "run", "points=21")[0] == 0
    found = Run("run").attachment("landscape")
    assert (found.rounds, sum(found.explained)) == ([0, 2, 4], pytest.approx(1))
    distance = torch.cat([(models[0][key] - models[1][key]).flatten() for key in models[0]]).norm()
    assert np.hypot(*found.path[1]) == pytest.approx(float(distance), rel=1e-3)

    from scipy.interpolate import RegularGridInterpolator

    surface = RegularGridInterpolator((found.down, found.across), np.array(found.loss))
    runtime = SavedRun("run").site
    rows = np.concatenate([share["train"] for share in runtime.shares.values()])
    ((x, y, _),) = runtime.batches_of(rows, 1000)
    for place, folder in zip(found.path[1:], ("run2", "run4"), strict=True):
        loss = torch.nn.functional.cross_entropy(fedpeel.load(folder)(x), y)
        assert surface(place[::-1]) == pytest.approx(loss.item(), rel=0.03)
    assert Path("run/figures/landscape.svg").exists()
