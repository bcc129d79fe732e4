"""What leaves a site under the default policy, and what `site check` says of that."""

import json
from pathlib import Path
from typing import get_args

import hospitals
import numpy as np
import pytest
import torch
from hospitals import NAMES, planted
from kit import raises
from pydantic import BaseModel
from sites import Guarded, Private, Sites

import fedpeel
from fedpeel import data
from fedpeel.deployment.site import gate
from fedpeel.deployment.site.policy import OUTPUTS, Policy
from fedpeel.runs.attachments import Exhibit
from fedpeel.transport import messages
from fedpeel.transport.messages import EvaluateReply, Message
from fedpeel.trees import leaves, pack

pytestmark = pytest.mark.usefixtures("app")
TABLE = {"data.size": None, "rounds": 1}


@pytest.fixture
def sites():
    sites = Private(hospitals.files(planted))
    for name in NAMES:
        sites.set_data(name, drop=["surname"])
    return sites


def sent(sites):
    replies = (reply for _, reply in sites.exchanges)
    return b"".join(
        up.header.model_dump_json().encode() + pack({"a": up.payload, "b": up.statistics})
        for up in replies
    )


def types_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from types_in(inner)


def test_every_field_of_every_reply_is_classified():
    waiting = [kind.reply for name, kind in messages.KINDS.items() if name != messages.DESCRIBE]
    while waiting:
        model = waiting.pop()
        assert gate.FIELDS[model].keys() == model.model_fields.keys(), model
        for name, field in model.model_fields.items():
            if gate.FIELDS[model][name] != gate.NEVER:
                waiting += types_in(field.annotation)


def test_what_is_not_classified_stays(monkeypatch):
    monkeypatch.delitem(gate.FIELDS[EvaluateReply], "layers")
    header = EvaluateReply(layers={"post": {"fc": {"x": 1.0}}})
    secret = {"rows": torch.ones(3)}
    reply = Message(header, secret, states=secret, files={"state": b"1"})
    assert gate.passed(messages.EVALUATE, reply, OUTPUTS) == Message(EvaluateReply())
    pictures = messages.ExportReply(
        exhibits=[Exhibit(title="", caption="", panels=[{"values": [[1.0]]}])]
    )
    assert gate.passed(messages.EXPORT, Message(pictures), OUTPUTS).header.exhibits == []


@pytest.mark.parametrize("plain", [False, True])
def test_nothing_of_one_patient_leaves_however_many_rows_she_has(plain, sites):
    if plain:
        own = {"folder": None, "data.drop": "surname"}
        sites = Sites(hospitals.files(planted), **dict.fromkeys(NAMES, own))
    run = sites.run_on("run", model="mlp", **TABLE)
    assert hospitals.found_in(sent(sites)) == []
    assert run.accuracy["post"] > 0.5
    assert run.embeddings.empty
    tensors = (pair for _, up in sites.exchanges for pair in leaves(up.payload))
    assert not [path for path, tensor in tensors if tensor.shape[:1] in ((53,), (147,))]


def test_the_search_finds_what_an_open_site_sends():
    sites = Guarded(hospitals.files(planted))
    sites.run_on("run", **TABLE)
    assert {"ashbury", hospitals.RARE_WARD, "77.28125"} <= set(hospitals.found_in(sent(sites)))


@pytest.mark.parametrize("key", ["categorical", "features", "label", "domain", "text", "split"])
def test_a_run_gives_no_role_to_a_dropped_column(key, sites):
    with raises(
        "federation.site-did-not-register", f"data.{key} names a column that the site drops"
    ):
        sites.run_on("run", **TABLE, **{f"data.{key}": " SURNAME"})
    assert hospitals.found_in(sent(sites)) == []


def test_a_run_reaches_no_column_by_renaming_or_beyond_the_sites_features(sites):
    with raises("federation.site-did-not-register", "cannot be loaded"):
        sites.run_on("run", **TABLE, **{"data.columns": "surname:x", "data.categorical": "x"})
    sites.set_data("north", drop=[], features=["age", "pulse"])
    only = TABLE | {"sites": ["north"]}
    with raises("federation.site-did-not-register", "data.features leaves out"):
        sites.run_on("run", **only, **{"data.domain": "surname"})
    sites.run_on("run", **only, **{"data.columns": ["age:x", "surname:age"]})
    assert hospitals.found_in(sent(sites)) == []


@pytest.mark.parametrize(
    "guess",
    [
        {"data.label": "b", "data.split": None, "data.group": "m"},
        {"data.label": "y", "data.columns": ["b:y", "m:x"]},
        {"data.label": "column2"},
    ],
)
def test_a_run_cannot_make_a_patients_row_the_header(guess):
    rows = [f"{'mf'[at % 2]},{'ab'[at % 3 > 0]},first" for at in range(60)]
    Path("rows.csv").write_text("\n".join(["sex,group,ward", "m,b,leprosarium", *rows]))
    sites = Private({"north": Path("rows.csv").resolve()})
    with raises("federation.site-did-not-register"):
        sites.run_on("run", **TABLE, **guess)
    assert b"leprosarium" not in sent(sites)


def test_a_site_reads_a_file_without_a_header_unless_it_drops_a_column_by_name():
    Path("rows.csv").write_text("\n".join(f"{at / 2},{at % 7},{'ab'[at % 2]}" for at in range(60)))
    settings = data.DataSettings(name="rows.csv", label="column3")
    assert len(data.load(settings, 0, part=True).labels) == 60
    with raises("data.bad-header"):
        data.load(settings.model_copy(update={"drop": ("surname",)}), 0, part=True)


def test_only_a_site_can_say_that_its_table_has_no_header():
    Path("rows.csv").write_text("\n".join(f"{at / 2},{at % 7},{'ab'[at % 2]}" for at in range(60)))
    sites = Private({"north": Path("rows.csv").resolve()})
    with raises("federation.site-did-not-register", "by its position"):
        sites.run_on("run", **TABLE, **{"data.label": "column3"})
    sites.set_data("north", label="column3")
    assert sites.run_on("run", **TABLE).summary["status"] == "finished"


def test_no_hash_leaves_that_would_confirm_a_guess(sites):
    sites.run_on("run", strategy="fedper", **TABLE | {"rounds": 2})
    stored = {file.stem for file in Path("north/state").rglob("*.safetensors")}
    digests = {
        folder.name for folder in Path("north/state/cache/data").iterdir() if folder.is_dir()
    }
    assert len(stored) > 2
    assert len(digests) > 0
    assert [name for name in stored | digests if name.encode() in sent(sites)] == []
    assert set(sites.go_on("run", rounds=3).clients.status) == {"ok"}


def test_an_update_of_a_few_samples_is_refused(sites):
    steps = {"epochs": 3, "local-steps": 2, "batch-size": 2}
    with raises("federation.site-did-not-register", "local-steps"):
        sites.run_on("run", **TABLE, **steps)


def test_only_public_data_can_have_a_min_count_below_five():
    assert Policy(min_count=1, outputs=OUTPUTS).min_count == 5
    assert "points" not in Policy(min_count=1, outputs=OUTPUTS).outputs
    assert Policy(min_count=1, outputs=OUTPUTS, public_data=True).outputs == OUTPUTS


def texts_in(value):
    if isinstance(value, dict | list):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return {text for part in parts for text in texts_in(part)}
    return {f"{value:.6g}" if isinstance(value, float) else str(value)} - {""}


@pytest.mark.parametrize("words", ["", "data.categorical=[surname,sex]"])
def test_site_check_shows_every_name_and_value_of_the_description(words, call):
    sites = Private(hospitals.files(planted))
    said = call("site", "check", "north", f"run={words}")[1]
    assert not Path("north/state/ledger.jsonl").exists()
    assert not Path("north/state/runs").exists()
    sites.run_on("run", **TABLE, **{"data.categorical": ["surname", "sex"] if words else None})
    (told,) = (
        up.header.registration for down, up in sites.exchanges[:3] if down.header.client == "north"
    )
    whole = json.loads(told.model_dump_json(exclude_defaults=True, exclude={"dataset"}))
    assert "ashbury" in texts_in(whole)
    assert [text for text in texts_in(whole) if text not in said] == []
    assert hospitals.RARE_WARD not in said.partition("\nsent ")[2]
    assert "weights: " in said


def test_an_external_site_scores_the_global_model_on_all_its_rows_and_never_trains():
    places = hospitals.files(
        lambda seed: hospitals.table(seed=seed).rename(columns={"ill": "label"})
    )
    sites = Guarded(places, west={"trains": False})
    run = sites.run_on("run", strategy="ditto", **TABLE | {"rounds": 2})
    alone = sites.run_on("two", strategy="ditto", sites=["east", "north"], **TABLE | {"rounds": 2})
    assert run.accuracy == alone.accuracy
    model, rows = fedpeel.load("run", client="global"), hospitals.table(seed=2)
    right = np.mean(np.array(model.predict(rows)) == rows.ill)
    assert run.score("accuracy", "global", "unseen") == pytest.approx(right)
    asked = [down.header for down, _ in sites.exchanges if down.header.client == "west"]
    assert {type(each) for each in asked} == {messages.Request, messages.MeasureRequest}
    with raises("settings.conflict", "west"):
        sites.run_on("private", strategy="fedper", **TABLE)


def test_a_run_cannot_rename_the_sites_column_of_patients(sites):
    planted().assign(visit=np.arange(200)).to_csv("north.csv", index=False)
    sites.set_data("north", group="patient", drop=["surname", "visit"])
    sites.run_on(
        "run", sites=["north"], **TABLE, **{"data.columns": ["patient:old", "age:patient"]}
    )
    assert hospitals.found_in(sent(sites)) == []


@pytest.mark.parametrize("first", range(50, 55))
def test_no_count_shows_a_declared_class_that_one_patient_has(first):
    rows = hospitals.table(300).assign(split=["train", "test"] * 150)
    rows["ill"] = ["a"] * (2 * first) + ["b"] * 2 + ["c"] * (298 - 2 * first)
    rows.to_csv("rows.csv", index=False)
    Path("study.toml").write_text('label = { column = "ill", classes = ["a", "b", "c"] }')
    sites = Private({"north": Path("rows.csv").resolve()})
    run = sites.run_on("run", **TABLE, **{"data.schema": "study.toml"})
    assert (set(run.partition["class"]), run.partition.samples.sum()) == ({"a", "c"}, 300)
    assert "b" not in set(run.metrics["class"])


def test_one_patients_diagnosis_among_several_labels_stays_unless_it_is_declared():
    diagnoses = ["flu|leprosy", *["flu", "gout", "flu|gout"] * 33]
    hospitals.table(100).assign(ill=diagnoses).to_csv("rows.csv", index=False)
    sites, settings = Private({"north": Path("rows.csv").resolve()}), TABLE | {"task": "multilabel"}
    with raises("federation.site-did-not-register", "fewer than 5"):
        sites.run_on("run", **settings, **{"data.label": "ill"})
    assert b"leprosy" not in sent(sites)
    Path("study.toml").write_text(
        'label = { column = "ill", classes = ["flu", "gout", "leprosy", "pox"] }'
    )
    sites.run_on("run", **settings, **{"data.schema": "study.toml"})
    assert fedpeel.load("run").classes == ["flu", "gout", "leprosy", "pox"]
