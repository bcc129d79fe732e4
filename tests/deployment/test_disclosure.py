"""Names that look like identifiers, and counts that are small."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import play
from sites import NAMES, SMALL, Guarded, Sites

from fedpeel import InputError, data
from fedpeel.analysis.paired import Discordant
from fedpeel.data import identifiers
from fedpeel.deployment.site import counts
from fedpeel.tasks import scores
from fedpeel.transport.messages import EvaluateReply, RegisterReply
from fedpeel.trees import leaves

pytestmark = pytest.mark.usefixtures("app")


def suspects_among(names, repeats=4):
    pd.DataFrame({"x": np.arange(len(names) * repeats) % 7, "label": names * repeats}).to_csv(
        "rows.csv", index=False
    )
    return identifiers.suspects(data.load(data.DataSettings(name="rows.csv"), 0, part=True))


@pytest.mark.parametrize(
    "names",
    [
        ["MRN0048213", "MRN0077120"],
        ["4837261", "9921004"],
        ["patient_1", "Patient 2"],
        ["sub-01", "sub-02"],
        ["p001", "p002", "p003"],
        ["Doe^Jane", "Roe^Richard"],
        ["jane@example.org", "1961-04-12", "12.04.1961", "078-05-1120", "1.2.840.113619.2.55"],
        ["3f2a9c1b7d4e", "550e8400-e29b-41d4-a716-446655440000"],
    ],
)
def test_identifiers_are_known_by_their_form(names):
    assert suspects_among(names) == sorted(names)


@pytest.mark.parametrize(
    "names",
    [
        ["benign", "malignant", "stage 4", "BI-RADS 3"],
        [str(number) for number in range(100)],
        ["p16", "p53", "HER2", "COVID-19", "C34.1", "T1N0M0", "2019", "18-65"],
        ["n01443537", "n02124075"],
    ],
)
def test_ordinary_classes_are_not(names):
    assert suspects_among(names) == []


def test_names_that_each_have_one_sample_are_suspect_whatever_their_form():
    names = [f"{first} {last}" for first in ("Ann", "Bo", "Cy", "Di") for last in "WXYZ"]
    assert suspects_among(names, repeats=1) == sorted(names)


@pytest.mark.parametrize("patients", [("alice", "bob", "carol", "dirk"), ("p1", "p2", "p3", "p4")])
def test_folders_of_patients_stop_a_site_until_it_says_what_they_are(patients, images, capsys):
    for at, file in enumerate(sorted((images / "north").glob("[12]/*"))):
        pair = patients[:2] if file.parent.name == "1" else patients[2:]
        folder = Path("nested", file.parent.name, pair[at % 2])
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
    places = {"east": images / "east", "north": Path("nested").resolve()}
    sites = Sites(places)
    with pytest.raises(InputError, match=r"north: It would send names .* look like identifiers"):
        sites.run_on("run", **SMALL, **{"data.classes": "all"})  # the server has no say in it
    assert patients[3] not in repr([(up.header.model_dump_json()) for _, up in sites.exchanges])
    assert f"{patients[3]}. If they are folders of patients" in capsys.readouterr().err

    sites = Sites(places, north={"data.folders": "class/group"})
    assert set(sites.run_on("run", **SMALL).partition["class"]) == {"1", "2", "3", "4"}
    sites = Sites(places, north={"names": "*", "data.folders": "site/class"})
    assert patients[3] in set(sites.run_on("vetted", **SMALL).partition["class"])


def test_too_many_classes_are_refused_at_one_site_and_among_all(images, monkeypatch, capsys):
    monkeypatch.setattr("fedpeel.data.labels.MAX_CLASSES", 3)
    monkeypatch.setenv("FEDPEEL_CACHE", str(Path("cache").resolve()))
    with pytest.raises(InputError, match="north: Its data cannot be loaded"):
        Sites({"north": images / "north"}).run_on("run", **SMALL)
    assert "classifying takes 2 to 3" in capsys.readouterr().err
    shutil.copytree(images / "north/1", "first/1")
    with pytest.raises(InputError, match="together have 4 classes"):
        Sites({"east": images / "east", "first": "first"}).run_on("run", **SMALL)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=30), st.integers(2, 11))
def test_rounding_leaves_no_small_cell_and_keeps_every_stretch_of_cells(cells, step):
    found = counts.in_turn(torch.tensor(cells), step).tolist()
    assert all(count >= 0 and count % step == 0 for count in found)
    assert all(count == 0 for count, true in zip(found, cells, strict=True) if true == 0)
    for end in range(len(cells) + 1):
        assert abs(sum(found[:end]) - sum(cells[:end])) <= step / 2


def every_count(reply):
    """Yield each count in a reply, without using the code that rounds them."""
    header = reply.header
    if isinstance(header, RegisterReply) and header.registration:
        told = header.registration
        yield from (count for own in told.info.class_counts.values() for count in own.values())
        yield from (count for own in told.summary.values() for count in (own.count, own.missing))
    if isinstance(header, EvaluateReply):
        yield from header.discordant[:3] if header.discordant else ()
        yield from header.paired[2:] if header.paired else ()
    for path, tensor in leaves({"scores": reply.statistics, "update": reply.payload}):
        places = path.endswith(("/cells", "/shape")) or path.startswith("update/weights")
        yield from () if places or tensor.is_floating_point() else tensor.flatten().tolist()


@pytest.mark.parametrize("strategy", ["fedpac", "fedfip", "fedgen"])
def test_no_count_that_leaves_is_small_and_the_scores_stay_near(strategy, images):
    shutil.copytree(images, "data")
    for file in sorted(Path("data/north/1").iterdir())[3:]:
        file.unlink()
    sites = Guarded({name: Path("data", name).resolve() for name in NAMES})
    for name in NAMES:
        sites.allow(name, min_count=5)
    settings = {"strategy": strategy, "model": "cnn", "data.size": 16, "rounds": 1}
    with pytest.raises(InputError, match=r"north: .* that have fewer than 5 samples"):
        sites.run_on("run", **settings)
    sites.allow("north", min_count=5, names=["1"])
    run = sites.run_on("run", **settings, **{"analysis.studies": ["tsne", "attribution"]})
    sent = [count for _, reply in sites.exchanges for count in every_count(reply)]
    assert len(sent) > 100
    assert {count % 5 for count in sent} == {0}
    assert run.embeddings.empty
    assert "Each of east, north, west rounds its counts" in " ".join(run.summary["notes"])
    for down, up in sites.exchanges:
        if down.header.client == "north" and "means" in up.payload:
            rows = torch.cat([up.payload["means"], up.payload["before"]["h"]], 1)
            assert rows.any(1).tolist() == [False, True, True, True]
    exact = play("simulated", data="data", **SMALL | settings)
    assert run.clients.set_index("client").accuracy_pre.isna()["west"]  # it has 4 test samples
    for name in NAMES[:2]:  # the pre model is the same, since nothing rounded has reached it yet
        (own, true) = (each.clients.set_index("client").loc[name] for each in (run, exact))
        assert (
            abs(own.accuracy_pre * own.test_samples - true.accuracy_pre * true.test_samples) <= 2.5
        )


def test_rounding_does_not_make_a_change_significant_where_there_is_none():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(2000):
        sites = [Discordant(*rng.poisson(2.5, 2).tolist(), 60) for _ in range(3)]
        told = zip(*(counts._discordant(each, 5) for each in sites), strict=True)
        low, high = Discordant(*map(sum, told)).interval()
        alarms += not low <= 0 <= high
    assert alarms / 2000 < 0.06


def test_rounded_histograms_give_nearly_the_same_auroc():
    rng = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (600,), generator=rng)
    outputs = torch.randn(600, 3, generator=rng) + torch.eye(3)[labels]
    total = scores.class_statistics(outputs, labels) | {"samples": torch.tensor(600)}
    exact, near = (
        scores.class_metrics(total),
        scores.class_metrics(scores.unpacked(counts._statistics(total, 10))),
    )
    assert near == pytest.approx(exact, abs=0.02)
    assert near != exact


@pytest.mark.parametrize("task", ["supervised", "regression"])
def test_a_tables_rare_categories_and_thin_columns_stay(task):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.normal(60, 9, 83).round(1), "label": np.arange(83) % 2})
    rows["ward"] = ["leprosy"] * 3 + ["east wing", "west wing"] * 40
    rows["dose"] = [77.25, 12.5, 31.5] + [None] * 80
    rows.to_csv("rows.csv", index=False)
    sites = Guarded({"north": Path("rows.csv").resolve()}, north={"min-count": 5})
    run = sites.run_on("run", task=task, **{"data.size": None, "analysis.every": 0})
    summary = sites.exchanges[0][1].header.registration.summary
    assert (summary["ward"].categories, summary["dose"].mean) == (("east wing", "west wing"), 0)
    assert summary["age"].mean == pytest.approx(rows.age.mean(), abs=2)
    assert {count % 5 for _, reply in sites.exchanges for count in every_count(reply)} == {0}
    assert run.summary["scores"]["test"]["post"]
    with pytest.raises(InputError, match="fewer training samples than its min-count"):
        sites.run_on("few", task=task, **{"data.size": None, "data.train-samples": 4})
