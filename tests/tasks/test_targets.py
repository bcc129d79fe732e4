"""Reading numbers, several labels and masks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import raises
from PIL import Image

from fedpeel.analysis import pixels
from fedpeel.data import DataSettings, cache, load, masks


def read(name, target, **keys):
    dataset = load(DataSettings(name=str(Path(name).resolve()), **keys), 0, target=target)
    return dataset, dataset.targets.take(np.arange(len(dataset.ids)), dataset.classes)


def table(text, target, **keys):
    Path("rows.csv").write_text(text)
    return read("rows.csv", target, **keys)


def test_numbers_are_read_as_people_write_them_and_a_missing_one_is_told():
    dataset, values = table(
        "a;Days;cost\n1;2,5;€ 1.200,50\n2;n/a;3\n3;4;5\n", "numbers", label=["days", "cost"]
    )
    assert (dataset.classes, values.tolist()) == (["days", "cost"], [[2.5, 1200.5], [4, 5]])
    assert [column.name for column in dataset.layout.columns] == ["a"]
    assert "lack of a target: 1 sample (such as train:1)" in dataset.notes[-1]


def test_numbers_are_scaled_by_the_training_rows_of_all_sites():
    values = np.arange(10.0) ** 2
    np.savez("a.npz", x=np.zeros((10, 2)), y=values)
    shares = {"a": {"train": np.arange(3)}, "b": {"train": np.arange(3, 8)}}
    dataset = read("a.npz", "numbers")[0].fitted_to(shares)
    wanted = (values - values[:8].mean()) / values[:8].std()
    np.testing.assert_allclose(dataset.targets_of(np.arange(10))[:, 0], wanted, rtol=1e-6)
    assert dataset.labels.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("x,labels\n1,cough|fever\n2,fever\n3,\n4,n/a\n", {}),
        ("x,labels\n1, Fever | cough|\n2,fever|fever\n3,\n4,?\n", {}),
        ("x,cough,fever\n1,1,1.0\n2,no,TRUE\n3,0,0\n4,,1\n", {"label": ["cough", "fever"]}),
    ],
)
def test_several_labels_are_the_same_however_they_are_written(text, keys):
    dataset, values = table(text, "labels", **keys)
    assert (dataset.classes, values.tolist()) == (["cough", "fever"], [[1, 1], [0, 1], [0, 0]])
    assert [dataset.strata[at] for at in dataset.labels] == ["cough", "fever", "(none)"]


@pytest.mark.parametrize("cells", [[["a", "b"], ["b"], []], [[1, 1], [0, 1], [0, 0]]])
def test_a_cell_may_hold_a_list(cells):
    pd.DataFrame({"x": [1, 2, 3], "labels": cells}).to_parquet("rows.parquet")
    assert read("rows.parquet", "labels")[1].tolist() == [[1, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("text", "target", "keys", "code", "named"),
    [
        ("x,y\n1,2\n2,long\n", "numbers", {}, "data.bad-targets", ["line 3", "`long`"]),
        ("x,z\n1,2\n2,3\n", "numbers", {}, "data.no-targets", ["data.label"]),
        ("x,y\n1,\n2,\n", "numbers", {}, "data.no-targets", ["all of y"]),
        ("x,a,b\n1,2,0\n", "labels", {"label": ["a", "b"]}, "data.bad-targets", ["`a`", "`2`"]),
        ("x,y\n1,a;b\n2,a\n", "labels", {}, "data.bad-targets", ["`a;b`", "`|`"]),
        ("x,a,b\n1,1,0\n", "class", {"label": ["a", "b"]}, "data.bad-setting", ["task=multilabel"]),
        ("x,y\n1,2\n2,3\n", "mask", {}, "data.no-targets", ["masks"]),
    ],
)
def test_targets_that_do_not_suit_the_task_are_refused(text, target, keys, code, named):
    with raises(code, *named):
        table(text, target, **keys)


@pytest.mark.parametrize(
    ("labels", "told"),
    [
        (np.arange(200) % 100, False),
        (18 + np.arange(200) % 50, True),
        (np.arange(200) ** 0.5 // 1, True),
    ],
)
def test_whole_numbers_that_look_like_a_quantity_are_told(labels, told):
    np.savez("a.npz", x=np.zeros((200, 2)), y=labels)
    for classes, wanted in ((None, told), ("all", False)):
        notes = load(DataSettings(name=str(Path("a.npz").resolve()), classes=classes), 0).notes
        assert ("task=regression" in "".join(notes)) == wanted


MASK = np.array([[0, 0, 1, 1], [0, 0, 1, 1], [2, 2, 0, 0], [2, 2, 0, 0]], np.uint8)


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".npy"):
        return np.save(name, content)
    return (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(name)


def with_palette():
    image = Image.fromarray(MASK)
    image.putpalette([9, 9, 9, 255, 0, 0, 0, 255, 0])
    return image


@pytest.mark.parametrize(
    ("name", "mask", "classes"),
    [
        ("a/masks/p.png", MASK * 127, ["0", "127", "254"]),
        ("a/Masks/P_mask.PNG", with_palette(), ["0", "1", "2"]),
        ("a/labels/p.tif", MASK.astype(np.uint16) * 1000, ["0", "1000", "2000"]),
        ("a/masks/p.png", np.dstack([MASK * 0, MASK * 0, MASK]), ["0", "#000001", "#000002"]),
        ("a/masks/p.npy", MASK.repeat(3, 0).repeat(3, 1)[None] * 1.0, ["0", "1", "2"]),
    ],
)
def test_a_masks_distinct_values_are_its_classes(name, mask, classes):
    for image in ("p.jpg", "alone.jpg"):
        save(f"set/a/images/{image}", MASK)
    save(f"set/{name}", mask)
    dataset, found = read("set", "mask", size=8)
    assert (dataset.classes, dataset.domain_names) == (classes, ["a"])
    assert found.tolist() == [MASK.repeat(2, 0).repeat(2, 1).tolist()]
    assert "lack of a mask: 1 file (such as a/images/alone.jpg)" in dataset.notes[0]
    if isinstance(mask, np.ndarray) and len(mask) == 4:
        assert masks.painted(MASK, classes).tolist() == mask.tolist()


@pytest.mark.parametrize(
    ("inputs", "sides", "shape"),
    [
        ((4, 5), (4, 5), (1, 4, 5)),
        ((4, 5, 2), (4, 5, 1), (2, 4, 5)),
        ((3, 4, 5), (4, 5), (3, 4, 5)),
        ((3, 4, 5), (3, 4, 5), (1, 3, 4, 5)),
        ((2, 3, 4, 5), (1, 3, 4, 5), (2, 3, 4, 5)),
    ],
)
def test_arrays_get_their_channels_first(inputs, sides, shape):
    mask = np.arange(np.prod(sides)).reshape(sides) % 2
    np.savez("a.npz", x=np.zeros((2, *inputs)), y=[mask, mask])
    save("set/images/p.npy", np.zeros(inputs))
    save("set/masks/p.npy", mask)
    for name in ("a.npz", "set"):
        dataset, found = read(name, "mask")
        assert (dataset.input_shape, found.shape[1:]) == (shape, shape[1:])


@pytest.mark.parametrize(
    ("name", "mask", "code", "named"),
    [
        ("p.jpg", MASK, "data.bad-targets", ["p.jpg", "JPEG"]),
        ("p.npy", MASK / 2, "data.bad-targets", ["p.npy", "whole numbers"]),
        ("p.npy", np.arange(4096).reshape(64, 64), "data.class-count", ["p.npy", "255"]),
        ("p.npy", np.ones((2, 4, 4)), "data.bad-targets", ["p.npy", "(2, 4, 4)"]),
        ("p.png", MASK * 0, "data.class-count", ["value 0"]),
        ("q.png", MASK, "data.no-targets", ["site/masks/NAME.png"]),
    ],
)
def test_a_mask_that_cannot_be_used_is_refused(name, mask, code, named):
    save("set/images/p.png", MASK)
    save(f"set/masks/{name}", mask)
    with raises(code, *named):
        read("set", "mask")


def test_damaged_targets_in_the_cache_are_decoded_again():
    dataset, values = table("x,y\n1,2\n2,3\n", "numbers")
    np.save(cache.cache_folder() / "data" / dataset.digest / "targets.npy", values + 1)
    assert read("rows.csv", "numbers")[1].tolist() == [[2], [3]]


@given(st.integers(0, 10**6), st.sampled_from([(4, 6), (2, 4, 6)]))
def test_a_sampled_pixel_has_its_own_class_at_every_resolution(seed, sides):
    coarse = np.random.default_rng(seed).integers(3, size=(5, *sides))
    fine = coarse.repeat(2, -1).repeat(2, -2)
    places, classes = pixels.sampled(fine, 3)
    for maps in (coarse, fine):
        assert pixels.features_at(torch.tensor(maps)[:, None], places)[:, 0].equal(classes)
    assert [set(own.tolist()) for own in classes.view(5, -1)] == [set(own.flat) for own in coarse]


@pytest.mark.parametrize(
    ("target", "given", "stored"),
    [
        ("numbers", [1.5, 2.5], [[1.5], [2.5]]),
        ("labels", [[0, 1], [1, 1]], [[0, 1], [1, 1]]),
        ("mask", [MASK, MASK.T], [MASK.tolist(), MASK.T.tolist()]),
    ],
)
def test_a_functions_samples_may_have_any_kind_of_target(target, given, stored):
    samples = [(torch.zeros(4, 4), torch.tensor(each)) for each in given]
    dataset = load(DataSettings(name=lambda: samples), 0, target=target)
    assert dataset.targets.take(np.arange(2), dataset.classes).tolist() == stored
    with raises("data.no-targets", "train:2"):
        load(DataSettings(name=lambda: [*samples, torch.zeros(4, 4)]), 0, target=target)
