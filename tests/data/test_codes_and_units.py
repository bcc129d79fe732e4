"""Codes for missing values, other spellings and other units give the clean twin, or a refusal."""

import numpy as np
import openpyxl
import pytest
from files import fitted, inputs, kinds, loaded, patients, saved
from kit import raises

from fedpeel.data import prepare, spellings

TABLE = patients(120, site=["north", "south"] * 60)
SOUTH = TABLE.site == "south"
EVERY_NINTH = np.arange(120) % 9 == 0


def alike(data, twin):
    return inputs(data) == pytest.approx(inputs(twin), abs=1e-3)


@pytest.mark.parametrize("code", [-9999, -999.9, -200, 999])
def test_a_code_far_from_the_other_values_is_a_missing_value(code):
    twin = fitted(saved(TABLE.assign(weight=TABLE.weight.mask(EVERY_NINTH)), "twin.csv"))
    file = saved(TABLE.assign(weight=TABLE.weight.mask(EVERY_NINTH, code)))
    data = fitted(file)
    assert alike(data, twin)
    assert f"missing: {code} in `weight`" in data.guesses
    assert prepare(data.preparation, {"age": TABLE.age[0], "weight": code}) == pytest.approx(
        inputs(twin)[:1]
    )
    assert inputs(fitted(file, missing=[])).shape == (120, 2)


@pytest.mark.parametrize("value", [0, -1, 99, 400])
def test_a_value_that_could_be_measured_stays(value):
    file = saved(TABLE.assign(weight=TABLE.weight.mask(EVERY_NINTH, value)))
    assert loaded(file).layout.missing == ()
    assert inputs(fitted(file, missing=value))[0, 2] == 1


def test_a_code_in_a_target_leaves_its_row_out():
    file = saved(TABLE.assign(label=TABLE.weight.mask(EVERY_NINTH, -9999)).drop(columns="weight"))
    assert len(loaded(file, "numbers").ids) == (~EVERY_NINTH).sum()


@pytest.mark.parametrize(
    ("names", "aliases"),
    [
        (["Y", "N", "yes", "no"], {"Y": "yes", "N": "no"}),
        (["0", "1", "false", "true", "unknown"], {"0": "false", "1": "true"}),
        (["F", "M", "female", "male"], {"F": "female", "M": "male"}),
        (["negative", "positive", "no"], {}),
        (["0", "1", "255"], {}),
        (["A", "B", "AB", "O"], {}),
        (["n", "s", "no"], {}),
        (["0", "1", "2", "yes"], {}),
        (["M", "male", "mixed"], {}),
    ],
)
def test_spellings_are_matched_where_only_one_reading_is_possible(names, aliases):
    assert spellings.aliases_among(names) == aliases


def with_smoker(north, south):
    smokes = np.arange(120) // 2 % 2
    return TABLE.assign(smoker=np.where(SOUTH, np.take(south, smokes), np.take(north, smokes)))


def test_a_category_in_two_spellings_is_one_and_in_two_codes_needs_a_key():
    twin = fitted(saved(with_smoker(["no", "yes"], ["no", "yes"]), "twin.csv"))
    assert alike(fitted(saved(with_smoker(["no", "yes"], ["N", "Y"]))), twin)
    file = saved(with_smoker(["no", "yes"], ["2", "1"]))
    with raises("data.sites-disagree", "`smoker`", "data.rename"):
        loaded(file, categorical="smoker")
    keys = {"categorical": "smoker", "rename": ["south/smoker/2:no", "south/smoker/1:yes"]}
    assert alike(fitted(file, **keys), twin)
    assert inputs(fitted(file, categorical="smoker", rename=[])).shape == (120, 6)


@pytest.mark.parametrize(
    ("column", "factor", "offset", "key"),
    [("age", 12, 0, "0.0833333"), ("weight", 2.5, 0, "0.4"), ("weight", 4, 32, "0.25-8")],
)
def test_a_column_in_other_units_is_refused_and_can_be_converted(column, factor, offset, key):
    other = TABLE[column].mask(SOUTH, TABLE[column] * factor + offset)
    file = saved(TABLE.assign(**{column: other}))
    with raises("data.sites-disagree", f"`{column}`", "data.scale"):
        loaded(file)
    assert alike(fitted(file, scale=f"south/{column}:{key}"), fitted(saved(TABLE, "twin.csv")))
    assert not alike(fitted(file, scale=[]), fitted("twin.csv"))
    with raises("data.no-such-domain", "south"):
        loaded(file, scale=f"suoth/{column}:2")


@pytest.mark.parametrize("ages", [(0, 18), (8, 17)])
def test_a_childrens_hospital_is_no_disagreement(ages):
    age = np.random.default_rng(0).uniform(*ages, 120).round(1)
    table = TABLE.assign(
        age=TABLE.age.mask(SOUTH, age.astype(int)), weight=TABLE.weight.mask(SOUTH, 4 + 3 * age)
    )
    assert loaded(saved(table)).domain_names == ["north", "south"]


def test_rows_that_begin_with_n_are_no_summaries():
    table = patients(40, ward=["a", "b"] * 19 + ["a", ""])
    table.insert(0, "smoker", ["y"] * 34 + ["n"] * 6)
    assert len(loaded(saved(table)).ids) == 40


def test_a_text_does_not_displace_many_measurements():
    numbers = {f"x{at}": np.random.default_rng(at).normal(size=60) for at in range(3)}
    file = saved(patients(message=[f"seen in room {at}" for at in range(60)], **numbers))
    with raises("data.ambiguous", "data.text=message", "data.drop=message"):
        loaded(file)
    assert (len(kinds(loaded(file, drop="message"))), kinds(loaded(file, text="message"))) == (
        5,
        {},
    )


def test_days_or_lists_are_not_taken_for_classes():
    days = patients().drop(columns="label").assign(target=np.arange(60) // 3 + 5)
    with raises("data.ambiguous", "task=regression"):
        loaded(saved(days))
    assert len(loaded("table.csv", classes="all").classes) == 20
    with raises("data.ambiguous", "task=multilabel"):
        loaded(saved(patients(label=["a", "b", "a|b"] * 20)))


def test_labels_with_spaces_between_them_are_split_unless_they_are_phrases():
    cells = ["haze", "road", "haze road", "road water", "haze water"] * 12
    assert loaded(saved(patients(label=cells)), "labels").classes == ["haze", "road", "water"]
    cells = ["lung opacity", "lung lesion", "edema"] * 20
    assert len(loaded(saved(patients(label=cells)), "labels").classes) == 3


def workbook(table):
    book = openpyxl.Workbook()
    for row in [list(table), *table.to_numpy().tolist()]:
        book.active.append(row)
    return book


def test_a_merged_cell_holds_for_its_rows_and_hidden_rows_need_a_key():
    table = patients(site=["north"] * 30 + ["south"] * 30)
    book = workbook(table)
    book.active.merge_cells("D2:D31")
    book.active.merge_cells("D32:D61")
    book.save("merged.xlsx")
    assert loaded("merged.xlsx").digest == loaded(saved(table)).digest
    book.active.row_dimensions[2].hidden = True
    book.save("hidden.xlsx")
    with raises("data.ambiguous", "1 hidden row", "data.hidden"):
        loaded("hidden.xlsx")
    assert loaded("hidden.xlsx", hidden="read").digest == loaded("table.csv").digest
    assert loaded("hidden.xlsx", hidden="skip").digest == loaded(saved(table[1:])).digest
