import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torchvision
from kit import raises
from PIL import Image

from fedpeel.data import SPLITS, DataSettings, images, load
from fedpeel.data.cache import cache_folder


def png(shade, mode="L", size=(6, 5)):
    file = io.BytesIO()
    Image.new(mode, size, shade).save(file, "PNG")
    return file.getvalue()


def folder(*names):
    for number, name in enumerate(names):
        path = Path("pictures", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(10 * number))
    return "pictures"


def parquet(path, shades, metadata=None, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    cells = [{"bytes": png(shade), "path": f"a/p{shade // 20}_{shade}.png"} for shade in shades]
    pq.write_table(pa.table({"image": cells, **columns}, metadata=metadata), path)


def loaded(name, seed=0, unlabelled=False, **settings):
    name = str(Path(name).absolute()) if isinstance(name, str) and Path(name).exists() else name
    return load(DataSettings(name=name, **settings), seed, unlabelled)


def rows(data):
    """Return each image's split, domain and class, keyed by its shade."""
    return {
        int(pixels[0, 0, 0]): (SPLITS[split], data.domain_names[domain], data.classes[label])
        for pixels, split, domain, label in zip(
            data.inputs, data.splits, data.domains, data.labels, strict=True
        )
    }


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["cat/a.png", "train/b.PNG"], [("train", "", "cat"), ("train", "", "train")]),
        (["x/cat/a.png", "y/dog/a.png"], [("train", "x", "cat"), ("train", "y", "dog")]),
        (["Test/cat/a.png", "val/dog/a.png"], [("test", "", "cat"), ("validation", "", "dog")]),
        (["x/test/cat/a.png", "train/y/dog/a.png"], [("test", "x", "cat"), ("train", "y", "dog")]),
    ],
)
def test_folder_layouts(names, expected):
    assert rows(loaded(folder(*names))) == dict(zip((0, 10), expected, strict=True))


def test_clutter_is_ignored_and_other_files_are_counted():
    data = loaded(folder("a/1.png", "b/1.png", "a/._1.png", "__MACOSX/a/1.png", "b/scan.svg"))
    assert data.ids == ["a/1.png", "b/1.png"]
    assert "1 .svg" in data.notes[0]


@pytest.mark.parametrize(
    ("names", "code", "named"),
    [
        (["a.png", "b.png"], "data.no-targets", ["class/file", "task=simclr"]),
        (["cat/a.png", "x/dog/a.png"], "data.layout", ["x/dog/a.png", "cat/a.png"]),
        (["train/a.png", "test/a.png"], "data.no-targets", ["pictures"]),
        (["cat/a.png"], "data.class-count", ["(cat)"]),
        (["cat/a.svg"], "data.empty", ["cat/a.svg"]),
    ],
)
def test_a_folder_that_cannot_be_understood_is_refused(names, code, named):
    with raises(code, *named):
        loaded(folder(*names))


@pytest.mark.parametrize(
    ("names", "labels", "domains"),
    [
        (["a.png", "b.png"], [-1, -1], [""]),
        (["all/a.png", "all/b.png"], [-1, -1], [""]),
        (["a.png", "cat/a.png", "dog/a.png", "Unlabeled/a.png"], [-1, -1, 0, 1], [""]),
        (["x/unlabelled/a.png", "y/unlabelled/a.png"], [-1, -1], ["x", "y"]),
        (["train/a.png", "test/a.png"], [-1], [""]),
        (["train/a/1.png", "train/b/1.png", "test/1.png", "unlabeled/1.png"], [0, 1, -1], [""]),
    ],
)
def test_unlabelled_images_are_kept_for_training_only(names, labels, domains):
    data = loaded(folder(*names), unlabelled=True)
    assert (list(data.labels), data.domain_names) == (labels, domains)
    assert len(data.classes) == max(labels) + 1
    assert ("1 held-out sample" in "".join(data.notes)) == (len(labels) < len(names))


def test_a_function_may_leave_labels_out():
    x = torch.zeros(2)
    samples = [x, (x,), (x, None), (x, torch.tensor(-1)), (x, 0), (x, 1)]
    assert list(loaded(lambda: samples, unlabelled=True).labels) == [-1] * 4 + [0, 1]
    assert "4 samples" in loaded(lambda: samples).notes[0]


def test_a_broken_image_is_named():
    folder("a/1.png", "b/1.png")
    Path("pictures/b/1.png").write_bytes(png(0)[:40])
    with raises("data.damaged-file", "b/1.png"):
        loaded("pictures")


def test_an_image_past_the_pixel_limit_is_refused_from_its_header():
    header = b"IHDR" + struct.pack(">IIBBBBB", 13_000, 13_000, 8, 0, 0, 0, 0)
    huge = png(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + png(0)[33:]
    with raises("data.too-large", "huge.png", "150,000,000"):
        images.Format(32, 3).decode(huge, "huge.png")


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (png(32896, "I;16"), [128] * 3),
        (png((0, 0, 0, 0), "RGBA"), [255] * 3),
        (png((1, 2, 3), "RGB"), [1, 2, 3]),
    ],
)
def test_pixels_are_scaled_and_never_clipped(data, expected):
    assert images.Format(4, 3).decode(data, "").tolist() == [[expected] * 4] * 4


def test_parquet_shards_splits_and_class_names():
    names = {"info": {"features": {"label": {"names": ["zebra", "ant"]}}}}
    metadata = {"huggingface": json.dumps(names)}
    parquet("set/data/train-00000-of-00002.parquet", [1, 2], metadata, label=[0, 1])
    parquet("set/data/train-00001-of-00002.parquet", [3], metadata, label=[1])
    parquet("set/data/test-00000-of-00001.parquet", [4], metadata, label=[0])
    data = loaded("set", size=8, channels=1)
    assert (data.classes, data.input_shape) == (["zebra", "ant"], (1, 8, 8))
    assert data.ids == ["test:0", "train:0", "train:1", "train:2"]
    assert rows(data) == {
        1: ("train", "", "zebra"),
        2: ("train", "", "ant"),
        3: ("train", "", "ant"),
        4: ("test", "", "zebra"),
    }


def test_one_parquet_file_with_domains_groups_and_named_columns():
    parquet("all.parquet", [0, 10, 20], Kind=[10, 2, 2], Domain=list("xyy"), patient=list("pqp"))
    data = loaded("all.parquet", label="kind", group="patient")
    assert rows(data) == {0: ("train", "x", "10"), 10: ("train", "y", "2"), 20: ("train", "y", "2")}
    assert (data.classes, list(data.groups)) == (["2", "10"], [0, 1, 0])
    assert list(loaded("all.parquet", label="kind", group=r"^(p\d+)_").groups) == [0, 0, 1]
    for settings, code, named in (
        ({}, "data.no-targets", ["data.label"]),
        ({"label": "knid"}, "data.no-such-column", ["`knid`", "`Kind`"]),
        ({"label": "kind", "group": "patinet"}, "data.bad-setting", ["patinet", "patient"]),
    ):
        with raises(code, *named):
            loaded("all.parquet", **settings)


def test_a_missing_label_and_a_cut_off_file_are_named():
    parquet("all.parquet", [0, 1, 2], label=["a", None, "b"])
    assert loaded("all.parquet").notes == [
        "Left out for lack of a label: 1 sample (such as train:1)."
    ]
    assert list(loaded("all.parquet", unlabelled=True).labels) == [0, -1, 1]
    Path("all.parquet").write_bytes(Path("all.parquet").read_bytes()[:-20])
    with raises("data.damaged-file", "all.parquet"):
        loaded("all.parquet")


def test_the_limit_is_a_seeded_sample_with_the_right_labels():
    parquet("all.parquet", range(100), label=[shade % 3 for shade in range(100)])
    first, other = (rows(loaded("all.parquet", seed, limit=20)) for seed in (0, 1))
    assert len(first) == 20
    assert first.keys() != other.keys()
    assert all(label == str(shade % 3) for shade, (_, _, label) in first.items())


def test_the_cache_decodes_once_and_notices_a_change_or_damage(monkeypatch):
    first = loaded(folder("a/1.png", "b/1.png"))
    with monkeypatch.context() as patch:
        patch.delattr(images.Format, "decode")
        assert loaded("pictures").digest == first.digest
    Path("pictures/a/1.png").write_bytes(png(77))
    changed = loaded("pictures")
    assert set(rows(changed)) == {77, 10}
    assert changed.digest != first.digest
    file = cache_folder() / "data" / changed.digest / "inputs.npy"
    content = file.read_bytes()
    file.unlink()
    file.write_bytes(content[:200])
    assert set(rows(loaded("pictures"))) == {77, 10}


def test_a_functions_tensors_are_used_as_they_are():
    x = torch.randn(6, 5) * 1000
    parts = {"train": torch.utils.data.TensorDataset(x[:4], torch.tensor([0, 2, 0, 2]))}
    data = loaded(lambda: parts | {"test": [(x[4], 0), (x[5], 2)]})
    assert (data.inputs == x.numpy()).all()
    assert list(data.labels) == [0, 2] * 3
    assert list(data.splits) == [0] * 4 + [2] * 2
    with raises("data.inconsistent", "train:1", "(3,)"):
        loaded(lambda: [(torch.zeros(2), 0), (torch.zeros(3), 1)])


def test_the_demo_has_four_disjoint_domains_of_300_training_digits():
    data = loaded("demo")
    assert len(set(data.ids)) == 1797
    assert list(np.bincount(data.domains[data.splits == 0])) == [300] * 4
    brightness = [data.inputs[data.domains == domain].mean() for domain in range(4)]
    assert brightness[data.domain_names.index("ink")] > 160 > 100 > brightness[0]


@pytest.mark.parametrize(("name", "kind"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_mnist_is_read_through_torchvision(name, kind):
    raw = cache_folder() / "downloads" / kind / "raw"
    raw.mkdir(parents=True)
    for prefix, labels in (("train", [3, 1, 4]), ("t10k", [9])):
        pixels = b"".join(bytes([label]) * 784 for label in labels)
        header = struct.pack(">4I", 0x803, len(labels), 28, 28)
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(header + pixels)
        header = struct.pack(">2I", 0x801, len(labels))
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(header + bytes(labels))
    data = loaded(name)
    assert data.input_shape == (1, 28, 28)
    assert list(data.labels) == list(data.inputs[:, 0, 0, 0]) == [3, 1, 4, 9]
    assert rows(data)[9] == ("test", "", "9" if name == "mnist" else "Ankle boot")


def test_cifar_is_read_through_torchvision_and_a_failed_download_says_what_to_do(monkeypatch):
    def offline(self):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", offline)
    with raises("data.download-failed", "CIFAR100", "data=PATH"):
        loaded("cifar100")

    def two_images(self, root, train, download):
        self.data = np.full((2, 32, 32, 3), [[[[5 + train]]], [[[7 + train]]]], np.uint8)
        self.targets, self.classes = [1, 0], ["ship", "frog"]

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "__init__", two_images)
    data = loaded("cifar10")
    assert (rows(data)[6], rows(data)[7]) == (("train", "", "frog"), ("test", "", "ship"))


@pytest.mark.parametrize("name", ["inputs.npy", "columns.npy", "facts.json"])
@pytest.mark.parametrize("place", [0.02, 0.5, 0.99])
def test_a_cache_with_one_flipped_bit_is_decoded_again(name, place):
    source = folder(*(f"{label}/{number}.png" for label in "ab" for number in range(6)))
    first = loaded(source)
    expected = np.array(first.inputs), first.labels.copy(), first.classes, first.preparation
    file = cache_folder() / "data" / first.digest / name
    content = bytearray(file.read_bytes())
    content[int(place * len(content))] ^= 1
    file.write_bytes(content)
    again = loaded(source)
    np.testing.assert_equal((np.array(again.inputs), again.labels), expected[:2])
    assert (again.classes, again.preparation) == expected[2:]
