import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from kit import raises
from PIL import Image

from fedpeel.data import PARTITIONS, DataSettings, deal, load


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    """The library, kept from the network and from the user's cache."""
    flower = importlib.import_module("flwr_datasets")
    library = importlib.import_module("datasets")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    monkeypatch.setattr(flower.federated_dataset, "event", lambda *_: pytest.fail("telemetry"))
    return library


def dealt(partition, clients=None):
    rows = np.arange(240)
    np.savez("set.npz", x=rows[:, None], y=rows // 60, domain=rows % 3)
    settings = DataSettings(name=str(Path("set.npz").absolute()))
    data = load(settings, 0)
    chosen = PARTITIONS.build(PARTITIONS.build(partition).as_table())
    shares = deal(data, settings, chosen, clients)
    return data, [np.concatenate(list(share.values())) for share in shares.values()]


def test_a_hub_layout_gives_its_images_splits_and_class_names(datasets):
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=["z", "a"]))
    for split, shades in (("train", [10, 20]), ("test", [30]), ("extra", [40])):
        columns = {
            "img": [Image.new("L", (4, 4), shade) for shade in shades],
            "label": [shade // 20 for shade in shades] if split != "extra" else [0],
        }
        part = datasets.Dataset.from_dict(columns, features)
        part.to_parquet(f"mine/data/{split}-00000-of-00001.parquet")
    data = load(DataSettings(name="hf://mine"), 0)
    assert (data.classes, data.labels.tolist()) == (["z", "a"], [0, 1, 1])
    assert (data.inputs[:, 0, 0, 0].tolist(), data.splits.tolist()) == ([10, 20, 30], [0, 0, 2])
    assert data.notes == ["Splits that are not used: extra."]
    with raises("data.download-failed", "hf://nobody/nothing"):
        load(DataSettings(name="hf://nobody/nothing"), 0)


def test_without_the_library_the_message_says_what_to_install(monkeypatch):
    for module in ("flwr_datasets", "flwr_datasets.partitioner"):
        monkeypatch.setitem(sys.modules, module, None)
    with raises("data.missing-extra", "pip install flwr-datasets"):
        load(DataSettings(name="hf://mine"), 0)
    with raises("data.missing-extra", "pip install flwr-datasets"):
        PARTITIONS.build("flwr-iid")


@pytest.mark.usefixtures("datasets")
class TestPartitioners:
    def test_the_long_and_the_short_name_deal_every_row_once_and_alike(self):
        names = ("flwr-dirichlet", "flwr_datasets.partitioner:DirichletPartitioner")
        short, long = (dealt({"name": name, "alpha": 1}, 4)[1] for name in names)
        assert [rows.tolist() for rows in short] == [rows.tolist() for rows in long]
        assert sorted(np.concatenate(short)) == list(range(240))
        other = dealt({"name": names[0], "alpha": 1, "seed": 1}, 4)[1]
        assert [set(rows) for rows in other] != [set(rows) for rows in short]

    def test_sorted_data_is_shuffled_before_it_is_cut(self):
        data, clients = dealt("flwr-iid", 4)
        assert [len(set(data.labels[rows])) for rows in clients] == [4] * 4

    def test_a_partitioner_may_decide_the_clients_and_leave_rows_out(self):
        data, clients = dealt("flwr-natural-id")
        assert sorted(tuple(set(data.domains[rows])) for rows in clients) == [(0,), (1,), (2,)]
        with pytest.warns(UserWarning):
            _, clients = dealt({"name": "flwr-size", "partition-sizes": [20, 50]})
        assert [len(rows) for rows in clients] == [20, 50]

    @pytest.mark.parametrize(
        ("partition", "code", "named"),
        [
            ("flwr-dirichlt", "settings.unknown-name", ["`flwr-dirichlet`"]),
            ({"name": "flwr-dirichlet", "alpha": -1}, "partition.failed", ["flwr-dirichlet"]),
            (
                {"name": "flwr-natural-id", "partition-by": "writer"},
                "data.bad-setting",
                ["data.domain=writer"],
            ),
        ],
    )
    def test_mistakes_are_named(self, partition, code, named):
        with raises(code, *named):
            dealt(partition)

    def test_a_partitioners_required_argument_is_asked_for(self):
        with pytest.raises(ValueError, match="alpha"):
            PARTITIONS.build("flwr-dirichlet")
