"""Memory and the stated limits, for many sites, classes and labels."""

import weakref
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from files import loaded
from kit import play, raises
from matplotlib.figure import Figure

from fedpeel.data.saved import write_partition
from fedpeel.report.plots import Picture
from fedpeel.tasks import scores


def test_only_a_few_sites_histograms_are_unpacked_at_a_time(monkeypatch):
    made, most = [], []

    def watched(sent):
        found = scores.unpacked(sent)
        made.append(weakref.ref(found["histogram"]))
        most.append(sum(each() is not None for each in made))
        return found

    monkeypatch.setattr("fedpeel.server.metrics.unpacked", watched)
    rng = np.random.default_rng(0)
    np.savez(
        "a.npz", x=rng.normal(size=(160, 4)), y=np.arange(160) // 20, domain=np.arange(160) % 20
    )
    play("run", data="a.npz", model="mlp", rounds=1, analysis={"every": 0})
    assert (len(most) > 20, max(most) <= 4) == (True, True)


def test_the_limits_hold_for_arrays_too(monkeypatch):
    np.savez("labels.npz", x=np.zeros((4, 2)), y=np.ones((4, 5001), np.uint8))
    with raises("data.class-count", "5,001"):
        loaded("labels.npz", "labels")
    monkeypatch.setattr("fedpeel.data.decoding.MAX_CLIENTS", 3)
    np.savez("sites.npz", x=np.zeros((4, 2)), y=np.arange(4) % 2, domain=np.arange(4))
    with raises("partition.client-count", "4 sites"):
        loaded("sites.npz")


def test_a_partition_that_cannot_be_written_whole_leaves_no_file(monkeypatch):
    def fall_short(path, _):
        path.write_bytes(b"{")
        raise OSError("1 written")

    np.savez("a.npz", x=np.eye(4), y=np.arange(4) % 2)
    data = loaded("a.npz")
    monkeypatch.setattr(Path, "write_text", fall_short)
    with raises("partition.unwritable", "could not be written whole"):
        write_partition(Path("split.json"), data, {"a": {"train": np.arange(4)}})
    assert not Path("split.json").exists()


@pytest.mark.filterwarnings("ignore:Glyph")
def test_a_figure_is_valid_xml_whatever_its_text():
    figure = Figure()
    figure.suptitle("dog\uffff")
    assert ElementTree.fromstring(Picture.of(figure, "", "", "").svg).tag.endswith("svg")
