"""Arrays, published benchmarks and awkward images."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from files import loaded, pictures, places
from kit import raises
from PIL import Image
from scipy.io import savemat

from fedpeel.data import DataSettings, load
from fedpeel.data.cache import cache_folder

DOMAINNET_TEN = "bird feather headphones ice_cream teapot tiger whale windmill wine_glass zebra"
OFFICE_TEN = "bike calculator headphones keyboard laptop_computer monitor mouse mug projector"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
def test_arrays_are_floats_with_their_own_splits_and_domains(save, order):
    x = np.arange(24).reshape(6, 4).copy(order)
    train = {"X_train": x, "y_train": np.eye(2)[[0, 1] * 3], "site_train": list("aaabbb")}
    save("set.npz", **train, test_features=x[:1], test_labels=[[1]], test_site=[b"b"])
    data = loaded("set.npz")
    assert (data.inputs.dtype, data.inputs.tolist()) == (np.float32, [*x.tolist(), [0, 1, 2, 3]])
    assert places(data)["train:2"] == ("train", "a", "0")
    assert places(data)["test:0"] == ("test", "b", "1")
    few = loaded("set.npz", limit=3)
    assert few.inputs[:, 0].tolist() == [4 * int(name.partition(":")[2]) for name in few.ids]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_uint8_arrays_are_images_of_their_own_size(axes):
    x = np.random.default_rng(0).integers(256, size=(2, 6, 6, 3), dtype=np.uint8)
    np.savez("set.npz", images=x.transpose(axes), labels=[0, 1])
    data = loaded("set.npz")
    assert (data.pixels, data.inputs.tolist()) == (True, x.tolist())
    assert loaded("set.npz", size=4, channels=1).input_shape == (1, 4, 4)


@pytest.mark.parametrize(
    ("arrays", "code", "named"),
    [
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "data.unknown-format", ["`x`"]),
        ({"x": [[1], [np.nan]], "y": [0, 1]}, "data.bad-value", ["x[1]"]),
        ({"x": [[1], [2]], "y": [0, 1, 1]}, "data.inconsistent", ["`y` is (3,)"]),
        ({"x": [[1], [2]], "y": [0.5, 1]}, "data.bad-targets", ["`y`", "task=regression"]),
        ({"a": [[1], [2]], "b": [0, 1]}, "data.no-inputs", ["a, b"]),
    ],
)
def test_unusable_arrays_are_refused(arrays, code, named):
    np.savez("set.npz", **arrays)
    with raises(code, *named):
        loaded("set.npz")


def test_decoding_holds_a_small_part_of_the_data_in_memory():
    np.savez("set.npz", x=np.ones((400, 50_000), np.float32), y=np.arange(400) % 2)

    def made():
        return ((np.ones(50_000, np.float32), row % 2) for row in range(400))

    for name in (str(Path("set.npz").absolute()), made):
        tracemalloc.start()
        data = load(DataSettings(name=name), 0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < data.inputs.nbytes / 10


def test_broken_images_are_skipped_on_request_and_named():
    pictures("set", "a/1.png", "a/2.png", "b/1.png", "b/2.png")
    Path("set/a/1.png").write_bytes(b"")
    Path("set/b/2.png").unlink()
    Path("set/b/2.png").symlink_to("gone.png")
    with raises("data.damaged-file", "a/1.png", "data.broken=skip"):
        loaded("set")
    data = loaded("set", broken="skip")
    assert (data.ids, list(data.labels), len(data.inputs)) == (["a/2.png", "b/1.png"], [0, 1], 2)
    assert data.notes == ["Skipped 2 broken images: a/1.png, b/2.png."]


def test_every_mode_of_image_gives_its_colour_under_any_name():
    red = Image.new("RGB", (9, 5), (255, 0, 0))
    Path("set/Zürich Süd/rouge vif").mkdir(parents=True)
    for mode, name in (("P", "1.GIF"), ("CMYK", "2.TIF"), ("RGBA", "3 é.PNG"), ("CMYK", "4.JPEG")):
        red.convert(mode).save(f"set/Zürich Süd/rouge vif/{name}")
    pictures("set", "Gene\u0300ve/gris/1.png")
    Path("set/sizes.csv").write_text("height,width\n5,9\n")
    data = loaded("set")
    assert (data.domain_names, data.classes) == (["Genève", "Zürich Süd"], ["gris", "rouge vif"])
    assert np.abs(data.inputs[1:].astype(int) - [255, 0, 0]).max() <= 2
    assert "sizes.csv" in data.notes[0]


def test_tiny_imagenet_is_tested_on_its_val_images():
    root = Path("download/tiny-imagenet-200")
    pictures(root, "train/n1/images/a.JPEG", "train/n2/images/b.JPEG", "val/images/v.JPEG")
    pictures(root, "test/images/t.JPEG")
    (root / "wnids.txt").write_text("n1\nn2\n")
    (root / "val/val_annotations.txt").write_text("v.JPEG\tn2\t0\t0\t9\t9\n")
    data = loaded("download")
    assert list(places(data).values()) == [
        ("train", "", "n1"),
        ("train", "", "n2"),
        ("test", "", "n2"),
    ]
    assert data.input_shape == (3, 64, 64)


def test_domainnet_has_the_usual_ten_classes_and_its_own_test_lists():
    classes = [*DOMAINNET_TEN.split(), "axe"]
    pictures(
        "set", *(f"{d}/{c}/{n}.png" for d in ("real", "sketch") for c in classes for n in "12")
    )
    Path("set/real_test.txt").write_text("real/whale/2.png 337\nreal/axe/2.png 11\n")
    data = loaded("set")
    assert data.classes == DOMAINNET_TEN.split()
    assert [name for name, at in places(data).items() if at[0] == "test"] == ["real/whale/2.png"]
    assert len(loaded("set", classes="all").classes) == 11
    two = loaded("set", classes=["zebra", "axe"])
    assert (two.classes, len(two.ids)) == (["axe", "zebra"], 8)


def test_office_caltech_joins_the_spellings_and_levels_of_its_two_sources():
    for domain in ("amazon", "dslr", "webcam"):
        classes = [*OFFICE_TEN.split(), "back_pack", "ruler"]
        pictures("set", *(f"{domain}/images/{name}/1.jpg" for name in classes))
    pictures("set", "caltech/backpack/1.jpg")
    data = loaded("set")
    assert data.classes == ["backpack", *OFFICE_TEN.split()]
    assert np.bincount(data.labels).tolist() == [4] + [3] * 9


def test_a_name_is_a_folder_in_the_cache():
    kept = cache_folder() / "downloads" / "pacs"
    with raises("data.not-found", str(kept), "art_painting"):
        loaded("pacs")
    domains = ["art_painting", "cartoon", "photo", "sketch"]
    pictures(kept, *(f"kfold/{domain}/{c}/1.jpg" for domain in domains for c in ("dog", "house")))
    assert loaded("pacs").domain_names == domains


def test_digit_five_is_read_from_its_matlab_files():
    def digits(*shape):  # the digits 0 and 7, as bright as ten times their value
        return np.stack([np.full(shape, 10 * digit, np.uint8) for digit in (0, 7)])

    hot, tens, colour = np.eye(10)[[0, 7]], np.array([[10], [7]]), digits(32, 32, 3)
    labels = {"label_train": hot, "label_test": hot}
    usps = np.empty((2, 2), object)
    for split in (0, 1):
        usps[split, 0], usps[split, 1] = digits(1, 28, 28) / 255, tens
    Path("set").mkdir()
    for name, content in {
        "mnist_data": {"train_32": digits(32, 32), "test_32": digits(32, 32), **labels},
        "mnistm_with_label": {"train": colour, "test": colour, **labels},
        "svhn_train_32x32": {"X": colour.transpose(1, 2, 3, 0), "y": tens},
        "svhn_test_32x32": {"X": colour.transpose(1, 2, 3, 0), "y": tens},
        "syn_number": {"train_data": colour, "test_data": colour}
        | {"train_label": tens % 10, "test_label": tens % 10},
        "usps_28x28": {"dataset": usps},
    }.items():
        savemat(f"set/{name}.mat", content)
    data = loaded("set")
    assert data.domain_names == ["mnist", "mnist_m", "svhn", "syn", "usps"]
    assert [label for _, _, label in places(data).values()] == ["0", "7"] * 10
    assert data.inputs[:, 0, 0, 0].tolist() == [0, 70] * 10
    assert data.splits.tolist() == [0, 0, 2, 2] * 5
