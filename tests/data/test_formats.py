"""Workbooks, the UCI repository's files, and the files of LEAF, PFLlib, MedMNIST and Dassl."""

import datetime
import io
import json
import os
import pickle
import zipfile
from pathlib import Path
from uuid import uuid4

import numpy as np
import openpyxl
import pytest
from files import fitted, inputs, kinds, loaded, patients, pictures, places, read_new, saved
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from kit import raises
from scipy.io import savemat

from fedpeel import InputError
from fedpeel.data import prepare
from fedpeel.data.tables import workbook
from fedpeel.integrations.benchmarks import leaf, pfllib, pickles

TABLE = patients()


def book(name="set.xlsx", hidden=(), **sheets):
    made = openpyxl.Workbook()
    made.remove(made.active)
    for title, rows in sheets.items():
        sheet = made.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    Path(name).parent.mkdir(exist_ok=True)
    made.save(name)
    return name


def rows_of(table):
    return [[*table], *table.astype(object).to_numpy().tolist()]


def test_a_sheet_with_a_title_units_dates_and_a_total_is_its_csv_twin():
    table = TABLE.assign(dose=TABLE.age / 1000 + 1, seen=datetime.datetime(2024, 3, 1))
    header, *rows = rows_of(table.assign(ill=TABLE.age > 50, note=[None] * 59 + [2]))
    above = [["Screening study"], [], header, ["years", "kg"]]
    name = book(Study=[*above, *rows, [], ["Total", table.weight.sum(), 30]])
    twin = fitted(saved(table.assign(ill=TABLE.age > 50, note=[None] * 59 + [2])))
    data = fitted(name, decimal="comma")
    assert inputs(data) == pytest.approx(inputs(twin))
    assert data.preparation.columns[1].mean == pytest.approx(table.dose.mean())
    assert "seen (dates)" in " ".join(data.notes) and "summary in row 66" in " ".join(data.notes)
    names, predicted = read_new(twin.preparation, name)
    assert (names[0], predicted) == ("set.xlsx:5", pytest.approx(inputs(twin)))


def test_each_sheet_is_a_site_but_for_notes_and_hidden_ones():
    sites = {"north": patients(seed=1), "south": patients(seed=2)}
    for site, table in sites.items():
        saved(table, f"twin/{site}.csv")
    others = {"Read me": [["Two sites."]], "Old": rows_of(TABLE), "Sheet3": []}
    others["Codes"] = [["name", "meaning"], ["age", "years"], ["label", "1: ill"], ["weight", "kg"]]
    name = book("set/all.xlsx", ["Old"], **others, **{at: rows_of(sites[at]) for at in sites})
    for data in (loaded(name), loaded("set")):
        assert (data.digest, data.guesses[-1]) == (
            loaded("twin").digest,
            "sites: the sheets' names",
        )
        assert "not read: Read me, Old, Codes" in data.notes[0]
    assert loaded(name, subset="Old").digest == loaded(saved(TABLE)).digest
    with raises("data.no-such-sheet", "`nord`", "`north`"):
        loaded(name, subset="nord")


def test_sheets_may_be_splits_and_a_workbook_beside_a_csv_file_is_a_copy():
    assert set(loaded(book(Train=rows_of(TABLE), Test=rows_of(TABLE))).splits) == {0, 2}
    book("set/all.xlsx", Sheet=rows_of(TABLE))
    saved(TABLE, "set/all.csv")
    assert len(loaded("set").ids) == 60


@pytest.mark.parametrize("separator", [",", "   "])
def test_a_data_file_has_numbered_columns_and_its_label_last(separator):
    text = TABLE.to_csv(index=False, header=False).replace(",", separator)
    data = fitted(saved(text, "heart.data"))
    assert inputs(data) == pytest.approx(inputs(fitted(saved(TABLE))))
    assert (data.labels.tolist(), "data.label=column3" in data.notes[0]) == ([*TABLE.label], True)
    _, predicted = read_new(data.preparation, saved("50,70\n40,60\n", "new.csv"))
    assert predicted == pytest.approx(
        prepare(data.preparation, [{"column1": 50, "column2": 70}, {"column1": 40, "column2": 60}])
    )


def test_any_table_without_a_header_is_read_once_its_label_is_counted():
    name = saved(TABLE[["label", "age"]].to_csv(index=False, header=False))
    with raises("data.bad-header", "data.label=column2"):
        loaded(name)
    data = loaded(name, label="column1")
    assert (data.labels.tolist(), kinds(data)) == ([*TABLE.label], {"column2": "number"})
    assert set(kinds(loaded(saved(TABLE, "named.data")))) == {"age", "weight"}
    assert len(loaded(saved("x,s,p\nb,y,e\nx,y,e\n", "mushroom.data")).ids) == 3


def test_images_are_found_without_their_extension():
    pictures("set/images", "I.1.JPG", "I.2.png")
    for column in ("image", "image_id"):
        saved(f"{column},age,label\nI.1,5,a\nI.2,6,b\n", "set/labels.csv")
        assert loaded("set").inputs[:, 0, 0, 0].tolist() == [9, 9]
    data = loaded(saved("isic_id,age,label\nI.1,5,a\nI.2,6,b\n", "set/labels.csv"))
    assert (data.pixels, "data.image=isic_id" in data.notes[-1]) == (False, True)
    pictures("set/images", "I.2.jpg")
    with raises("data.ambiguous", "`I.2`", "I.2.jpg", "I.2.png"):
        loaded("set/labels.csv", image="isic_id")


X = np.random.default_rng(0).random((8, 1, 4, 4), np.float32)
Y = np.arange(8) % 2
SHARES = {
    ("train", "0"): [0, 1, 2],
    ("train", "1"): [3, 4, 5],
    ("test", "0"): [6],
    ("test", "1"): [7],
}


def samples(data):
    """Return each sample's split, domain and class, keyed by its first value."""
    return dict(
        zip(data.inputs.reshape(len(data.ids), -1)[:, 0], places(data).values(), strict=True)
    )


EXPECTED = {X[row].flat[0]: (*place, str(Y[row])) for place in SHARES for row in SHARES[place]}


@pytest.mark.parametrize("layout", ["pfllib", "a file a split", "a file a site", "leaf"])
def test_each_clients_arrays_keep_their_client_and_split(layout):
    for (split, site), rows in SHARES.items():
        own, file = {"x": X[rows], "y": Y[rows]}, Path(saved("", f"set/{split}/{site}.npz"))
        if layout == "pfllib":
            saved("{}", "set/config.json")
            np.savez_compressed(file, data=own)
        elif layout == "a file a split":
            np.savez(file, **own)
        elif layout == "leaf":
            write_leaf(
                f"set/{split}/all_data_{site}.json", {site: (X[rows].reshape(-1, 16), Y[rows])}
            )
        else:
            file.unlink()
            earlier = dict(np.load(f"set/{site}.npz")) if split == "test" else {}
            np.savez(f"set/{site}.npz", **earlier, **{f"{at}_{split}": own[at] for at in own})
    data = loaded("set")
    assert (samples(data), data.notes, len(set(data.ids))) == (EXPECTED, [], 8)


@given(
    hnp.arrays(hnp.integer_dtypes() | hnp.floating_dtypes(), hnp.array_shapes()), st.integers(3, 4)
)
def test_a_pickled_array_is_what_numpy_reads(array, protocol):
    for own in (array, array.T):
        found = pickles.arrays_in(io.BytesIO(pickle.dumps(np.array({"x": own}), protocol)))
        np.testing.assert_array_equal(found["x"], own, strict=True)


def test_no_code_in_a_pickle_runs():
    class LeavesATrace:
        def __reduce__(self):
            return os.mkdir, ("trace",)

    for x, named in ((LeavesATrace(), "mkdir"), (np.array([[], [1]], object), "objects in `x`")):
        np.savez("set.npz", data={"x": x, "y": Y[:2]})
        with raises("data.unknown-format", named, "allow_pickle"):
            loaded("set.npz")
    assert not Path("trace").exists()


def write_leaf(name, users):
    data = {
        at: {"x": np.asarray(x).tolist(), "y": np.asarray(y).tolist()}
        for at, (x, y) in users.items()
    }
    sizes = [len(own["y"]) for own in data.values()]
    return saved(json.dumps({"users": [*data], "num_samples": sizes, "user_data": data}), name)


def test_femnist_gives_its_images_from_among_leafs_other_stages():
    images = np.random.default_rng(0).integers(256, size=(2, 28, 28))
    for folder in ("train", "all_data", "sampled_data"):
        write_leaf(f"femnist/data/{folder}/a.json", {"f0": (images.reshape(2, -1) / 255, [0, 1])})
    data = loaded("femnist")
    assert (data.pixels, data.inputs[..., 0].tolist()) == (True, images.tolist())


def test_the_order_of_leafs_users_does_not_count():
    users = {"u1": ([[0.5, 2]], [0]), "u2": ([[3, 0.25]], [1])}
    turned = dict(reversed(users.items()))
    assert loaded(write_leaf("a.json", users)).digest == loaded(write_leaf("b.json", turned)).digest


def test_leafs_tweets_characters_and_faces():
    tweets = [["1", "Mon", "NO_QUERY", "ann", text, "training"] for text in ("so good", "bad")]
    twin = loaded(saved("text,label,domain\nso good,1,ann\nbad,0,ann\n"))
    assert loaded(write_leaf("sent140.json", {"ann": (tweets, [1, 0])})).digest == twin.digest
    plays = loaded(write_leaf("plays.json", {"LEAR": (["to be"] * 4, [" ", "?", "a", "A"])}))
    assert plays.classes == ["A", "a", "question mark", "space"]
    pictures("celeba/data/raw/img_align_celeba", "1.jpg", "2.jpg")
    write_leaf("celeba/data/train/a.json", {"7": (["1.jpg", "2.jpg"], [0.0, 1.0])})
    assert (loaded("celeba").input_shape, loaded("celeba").classes) == ((3, 32, 32), ["0", "1"])
    with raises("data.unknown-format", "reddit.json"):
        loaded(write_leaf("reddit.json", {"u": ([[["a", "b"]]], ["b"])}))


def medmnist(x, y):
    np.savez_compressed(
        "set.npz",
        **{
            f"{split}_{key}": own
            for split in ("train", "val", "test")
            for key, own in (("images", x), ("labels", y))
        },
    )
    return "set.npz"


def test_medmnists_volumes_are_volumes_and_its_chest_labels_are_several():
    x = np.random.default_rng(0).integers(256, size=(2, 6, 6, 6), dtype=np.uint8)
    data = loaded(medmnist(x, [[0], [1]]))
    assert data.inputs[:2, 0] == pytest.approx(x / 127.5 - 1, abs=1e-6)
    assert (prepare(data.preparation, x) == data.inputs[:2]).all()
    chest = loaded(medmnist(x[:, 0], [[0, 1, 1], [0, 0, 0]]), "labels")
    assert (chest.input_shape, chest.targets.values[0].tolist()) == ((1, 6, 6), [0, 1, 1])


def test_dassls_pacs_has_its_lists_splits_and_not_its_damaged_image():
    names = ["photo/dog/1.jpg", "photo/dog/2.jpg", "sketch/house/1.png"]
    pictures("pacs/images", *names)
    saved(f"{names[0]} 1\n", "pacs/splits/photo_train_kfold.txt")
    saved(f"{names[1]} 1\r\n\n", "pacs/splits/photo_crossval_kfold.txt")
    saved(f"{names[0]} 1\n{names[1]} 1\n", "pacs/splits/photo_test_kfold.txt")
    lines = f"{names[2]} 6\nsketch/dog/n02103406_4068-1.png 1\n"
    saved(lines, "pacs/splits/sketch_train_kfold.txt")
    expected = [
        ("train", "photo", "dog"),
        ("validation", "photo", "dog"),
        ("train", "sketch", "house"),
    ]
    assert places(loaded("pacs")) == dict(zip(names, expected, strict=True))


def test_kd3as_digit_five_has_its_synthetic_digits_as_svhn_is_saved():
    digits = np.stack([np.full((32, 32, 3), shade, np.uint8) for shade in (0, 70)], -1)
    for split in ("train", "test"):
        name = saved("", f"base/dataset/DigitFive/synth_{split}_32x32.mat")
        savemat(name, {"X": digits, "y": [[10], [7]]})
    data = loaded("base")
    assert [at[1:] for at in places(data).values()] == [("syn", "0"), ("syn", "7")] * 2
    assert data.inputs[:, 0, 0, 0].tolist() == [0, 70] * 2


def whole(kind):
    if kind == "xlsx":
        return book(Sheet=rows_of(TABLE[:6]))
    if kind == "json":
        return write_leaf("set.json", {"u": (X[:2, 0, 0], Y[:2])})
    np.savez("set.npz", data={"x": X, "y": Y})
    return "set.npz"


@given(
    st.sampled_from(["xlsx", "json", "npz"]),
    st.integers(0, 9999),
    st.binary(max_size=3),
    st.booleans(),
)
def test_a_damaged_file_gives_samples_or_a_message(kind, place, junk, cut):
    def damaged(content):
        at = place % len(content)
        return content[:at] + junk + (b"" if cut else content[at + len(junk) :])

    source, name = whole(kind), f"{uuid4()}.{kind}"
    if kind == "json":
        saved(damaged(Path(source).read_bytes()), name)
    else:  # within the archive, whose checksums would hide the readers behind them
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(name, "w") as new:
            for at in old.namelist():
                inside = at.endswith(("sheet1.xml", ".npy"))
                new.writestr(at, damaged(old.read(at)) if inside else old.read(at))
    try:
        assert np.isfinite(inputs(fitted(name))).all()
    except InputError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("kind", "module", "limit"),
    [
        ("xlsx", workbook, "MOST_BYTES"),
        ("xlsx", workbook, "_MOST_CELLS"),
        ("json", leaf, "_MOST_BYTES"),
        ("npz", pfllib, "_MOST_BYTES"),
    ],
)
def test_an_oversized_file_is_refused(kind, module, limit, monkeypatch):
    monkeypatch.setattr(module, limit, 10)
    with raises("data.too-large", " 10 "):
        loaded(whole(kind))
