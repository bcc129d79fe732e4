"""A study's schema, and a site's mapping to it."""

from pathlib import Path

import hospitals
import numpy as np
import pytest
from kit import go_on, play, raises

import fedpeel
from fedpeel import InputError, data

MAPPING = {
    "columns": ["Alter:age", "Puls:pulse", "Geschlecht:sex", "krank:ill"],
    "scale": ["age:0.08333333333333333"],
    "rename": ["sex/1:f", "sex/2:m"],
    "recode": ["N:no", "J:yes"],
}


@pytest.fixture(autouse=True)
def files():
    Path("study.toml").write_text(hospitals.SCHEMA)
    (rows := hospitals.table()).assign(note="x").to_csv("agreed.csv", index=False)
    own = {
        "Alter": rows.age * 12,
        "Puls": rows.pulse,
        "Geschlecht": rows.sex.map({"f": 1, "m": 2}),
        "krank": rows.ill.map({"no": "N", "yes": "J"}),
    }
    rows[[]].assign(**own).to_csv("own.csv", index=False, sep=";", decimal=",")


def load(name, **keys):
    return data.load(data.DataSettings(name=name, schema="study.toml", **keys), 0, part=True)


def test_a_mapped_table_reads_as_the_agreed_one():
    own, agreed = load("own.csv", **MAPPING), load("agreed.csv")
    share = {"a": {"train": (rows := np.arange(200))}}
    assert [column.name for column in agreed.layout.columns] == ["age", "pulse", "sex"]
    np.testing.assert_allclose(
        *(each.fitted_to(share).take(rows) for each in (own, agreed)), atol=1e-6
    )
    assert (own.classes, own.labels.tolist()) == (["no", "yes"], agreed.labels.tolist())


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([], ["lacks `ill`, `age`, `pulse`, `sex`"]),
        (
            ["Alter:age", "Geschlecht:sex", "krank:ill"],
            ["lacks `pulse`", "`age` must be from 10 to 110 years", "`sex` has", "label has J, N"],
        ),
        (
            ["Alter:age", "krank:pulse"],
            ["lacks `ill`, `sex`", "`pulse` must hold numbers", "200 values outside"],
        ),
    ],
)
def test_every_mismatch_is_listed_at_once(columns, expected):
    with pytest.raises(InputError) as refused:
        load("own.csv", columns=columns, scale=["pulse:2"])
    lines = str(refused.value).split("\n- ")[1:]
    assert (refused.value.code, len(lines)) == ("data.schema-mismatch", len(expected))
    assert all(text in line for text, line in zip(expected, lines, strict=True))


def test_a_site_has_the_schemas_classes_and_may_lack_a_columns_values():
    hospitals.table().query("ill == 'yes'").assign(pulse=None).to_csv("few.csv", index=False)
    few = load("few.csv")
    assert (few.classes, set(few.labels), len(few.layout.columns)) == (["no", "yes"], {1}, 3)


def test_a_run_keeps_its_schema_and_reads_new_rows_by_its_own_names(call):
    mapping = {f"data.{key}": value for key, value in MAPPING.items()}
    run = play(
        "run",
        data="own.csv",
        model="mlp",
        clients=2,
        rounds=1,
        **{"data.schema": "study.toml"},
        **mapping,
    )
    Path("study.toml").unlink()
    assert (go_on("run", rounds=2).summary["rounds"], run.settings["event"]) == (2, "yes")
    assert call("predict", "run", "own.csv", "out=found.csv")[0] == 0
    assert call("evaluate", "run", "data=own.csv", "split=all")[0] == 0
    assert fedpeel.load("run").classes == ["no", "yes"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("label.column = 'a'\ncolumns.x.unit = 'kg'", "either a `range` or `categories`"),
        ("label.column = 'a'\ncolumns.x.range = [2, 1]", "lower end"),
        ("label.column = 'a'\ncolumns.x.rnage = [1, 2]", "range"),
        ("label.column = 'a'\ncolumns.A.range = [1, 2]", "is the label"),
        ("columns.x.range = [1, 2]", "label's column"),
        ("label = { classes = [0, 1], event = 2 }", "one of two `classes`"),
    ],
)
def test_a_faulty_schema_is_refused_by_its_key(text, said):
    Path("study.toml").write_text(text)
    with raises("data.bad-schema", said):
        data.DataSettings.from_table({"schema": "study.toml"})


def test_a_run_cannot_name_other_columns_beside_a_schema():
    with raises("data.unused-setting", "data.features"):
        data.DataSettings.from_table({"schema": "study.toml", "features": ["note"]})
