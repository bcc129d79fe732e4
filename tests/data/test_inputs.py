import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from files import read_new
from kit import raises
from PIL import Image

from fedpeel.data import DataSettings, Preparation, load, load_like, prepare, read_inputs
from fedpeel.training.batches import Batches


def settings(name, **others):
    return DataSettings(name=str(Path(name).absolute()), **others)


def trained(name, **others):
    """Return the preparation as a run folder holds it, the classes, and the model's inputs."""
    data = load(settings(name, **others), 0)
    rows = np.arange(len(data.ids))
    data = data.fitted_to({"all": {"train": rows}})
    (batch,) = Batches.of(data, rows, 100, torch.device("cpu"), False)
    stored = json.loads(json.dumps(data.preparation.model_dump()))
    return Preparation.model_validate(stored), data.classes, batch.inputs.numpy()


def photos(*names):
    exif = Image.Exif()
    exif[0x0112] = 6
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(256, size=(90, 70, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(name, exif=exif)
    return list(names)


def test_images_are_prepared_exactly_as_in_training():
    files = photos("set/cat/1.jpg", "set/dog/1.png")
    preparation, _, expected = trained("set", size=8)
    with Image.open(files[0]) as first, Image.open(files[1]) as second:
        upright = [np.rot90(np.asarray(image), -1) for image in (first, second)]
        for samples in (files, [first, second], np.stack(upright)):
            assert np.array_equal(prepare(preparation, samples), expected)
    assert np.array_equal(prepare(preparation, upright[0]), expected[:1])
    Path("set/cat/scan.dcm").touch()
    Path("list.csv").write_text("\n".join(["path", *files]))
    notes = []
    for path in ("set", "list.csv"):
        names, inputs = read_new(preparation, path, notes=notes)
        assert (names, inputs.tolist()) == (files, expected.tolist())
    assert notes == ["Not read: 1 file: 1 .dcm (cat/scan.dcm)."]
    with raises("data.unsuited-input", "(3, 8, 8)"):
        prepare(preparation, np.zeros((1, 3, 8, 8)))


def test_rows_are_prepared_exactly_as_in_training():
    rows = pd.DataFrame({"Age": [3.5, None, 9], "city": ["Köln", "Rom", None], "label": [0, 1, 0]})
    rows.to_csv("old.csv", index=False)
    preparation, _, expected = trained("old.csv")
    for samples in (rows, rows.convert_dtypes(), rows.to_dict("records")):
        assert np.array_equal(prepare(preparation, samples), expected)
    assert np.array_equal(prepare(preparation, {"age": "3,5", "CITY": "köln"}), expected[:1])
    rows[["city", "Age"]].to_csv("new.csv", index=False, sep=";", decimal=",")
    names, inputs = read_new(preparation, "new.csv")
    assert (names[0], inputs.tolist()) == ("new.csv:2", expected.tolist())
    with raises("data.no-such-column", "`city`"):
        prepare(preparation, {"age": 1})
    with raises("data.unsuited-input", "age, city"):
        prepare(preparation, "old")


def test_text_is_prepared_exactly_as_in_training():
    texts = ["Good, and cheap", "très mauvais"]
    pd.DataFrame({"review": texts, "label": ["up", "down"]}).to_csv("old.csv", index=False)
    preparation, _, expected = trained("old.csv", words=64)
    Path("one.txt").write_text(texts[1], "utf-16")
    Path("bare.csv").write_text("\n".join(["Text", *texts]), "utf-8")
    assert np.array_equal(prepare(preparation, texts), expected)
    assert np.array_equal(read_new(preparation, "one.txt", "bare.csv")[1], expected[[1, 0, 1]])


def test_arrays_are_prepared_exactly_as_in_training_and_in_chunks():
    x = np.random.default_rng(0).normal(size=(300, 2, 5))
    np.savez("old.npz", x=x[:4], y=[0, 1, 0, 1])
    np.savez("new.npz", anything=x)
    preparation, _, expected = trained("old.npz")
    assert np.array_equal(prepare(preparation, torch.tensor(x[:4])), expected)
    chunks = [
        np.stack([at.inputs for at in some]) for some in read_inputs(preparation, ["new.npz"])
    ]
    assert len(chunks) > 1
    assert np.array_equal(np.concatenate(chunks), x.astype(np.float32))
    with raises("data.unsuited-input", "(2, 5)", "sample 1 is (3,)"):
        prepare(preparation, [[1, 2, 3]])


def test_the_first_format_of_a_preparation_keeps_its_meaning():
    stored = """{"format": 1, "kind": "table", "shape": [6], "dtype": "float32", "columns": [
        {"name": "age", "kind": "number", "mean": 40, "scale": 10, "flag_missing": true},
        {"name": "city", "kind": "category", "categories": ["bern", "rom"]}],
        "text": ["note"], "words": 2, "decimal": null}"""
    rows = [{"age": 55, "city": "Rom", "note": "hello"}, {"age": None, "city": "Oslo"}]
    expected = np.array([[1.5, 0, 0, 1, 0, np.log(2)], [0, 1, 0, 0, 0, 0]])
    assert prepare(Preparation.model_validate_json(stored), rows) == pytest.approx(expected)


def test_new_rows_get_the_runs_statistics_and_classes():
    Path("old.csv").write_text("x,c,label\n1,u,ant\n3,v,bee\n")
    preparation, classes, _ = trained("old.csv")
    Path("new.csv").write_text("Label,extra,C,x\nBee,5,v,10\nBee,6,w,2\n")
    data = load_like(settings("new.csv"), preparation, classes)
    data = data.fitted_to({"all": {"train": np.arange(2)}})
    assert data.take(np.arange(2)).tolist() == [[0, 1, 8], [0, 0, 0]]
    assert (data.classes, list(data.labels)) == (["ant", "bee"], [1, 1])
    assert "c (w)" in data.notes[-1]
    for content, code, named in (
        ("x,c,label\n1,u,cow\n", "data.unknown-class", ["cow", "ant, bee"]),
        ("x,label\n1,ant\n", "data.no-such-column", ["`c`"]),
        ("x,c\n1,u\n", "data.no-targets", ["data.label"]),
        ("x,c,label\n1,u,\n", "data.no-targets", ["`label` is empty"]),
    ):
        Path("new.csv").write_text(content)
        with raises(code, *named):
            load_like(settings("new.csv"), preparation, classes)
    photos("set/ant/1.png")
    with raises("data.unsuited-input", "table", "images"):
        load_like(settings("set"), preparation, classes)


def test_new_images_get_the_runs_size_and_may_lack_a_class():
    photos("old/cat/1.png", "old/dog/1.png")
    photos("new/dog/1.png")
    preparation, classes, expected = trained("old", size=6, channels=1)
    data = load_like(settings("new", size=20), preparation, classes)
    (batch,) = Batches.of(data, np.arange(1), 1, torch.device("cpu"), False)
    assert (batch.inputs.tolist(), batch.labels.tolist()) == (expected[:1].tolist(), [1])
