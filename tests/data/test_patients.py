"""Patients and duplicates are found without a setting, and chance twins are not."""

import numpy as np
import pandas as pd
import pytest
from files import kinds, loaded, patients, saved
from hypothesis import given
from hypothesis import strategies as st

from fedpeel.data import PARTITIONS, DataSettings, deal

TABLE = patients()
WHO = np.arange(60) // 3


def units(data):
    return len(set(data.units))


@pytest.mark.parametrize("name", ["patient_id", "Patient", "SubjectID", "MRN", "record_id", "id"])
def test_a_column_of_ids_that_repeat_groups_the_rows_and_is_no_input(name):
    file = saved(TABLE.assign(**{name: [f"x{at}" for at in WHO]}))
    data = loaded(file)
    assert (units(data), set(kinds(data))) == (20, {"age", "weight"})
    assert f"patients: `{name}`" in data.guesses
    assert units(loaded(file, drop=name)) == 20
    assert units(loaded(file, leaks="allow")) == 60


@pytest.mark.parametrize("name", ["ward_id", "doctor_id", "patient_age"])
def test_other_columns_that_repeat_are_no_patients(name):
    assert units(loaded(saved(TABLE.assign(**{name: WHO})))) == 60


def test_a_row_without_an_id_is_a_patient_by_itself():
    ids = pd.Series(WHO, dtype="Int64").mask(WHO < 2)
    assert units(loaded(saved(TABLE.assign(patient_id=ids)))) == 18 + 6


def test_ids_that_each_file_or_site_counts_anew_take_no_row_out_of_training():
    saved(patients(seed=1, id=range(60)), "files/train.csv")
    saved(patients(seed=2, id=range(60)), "files/test.csv")
    for seed, site in enumerate(("north", "south")):
        split = np.where(np.arange(60) % 3 == seed, "test", "train")
        saved(patients(seed=seed, patient_id=range(60), split=split), f"sites/{site}.csv")
    for name, partition, rows in (("files", "iid", 60), ("sites", "domain", 80)):
        shares = deal(loaded(name), DataSettings(), PARTITIONS.build(partition), 2)
        assert sum(len(share["train"]) for share in shares.values()) == rows


@given(st.integers(0, 999), st.integers(2, 4))
def test_copies_in_a_wide_table_are_one_unit(seed, copies):
    rows = np.random.default_rng(seed).normal(size=(40, 8)).round(2).repeat(copies, 0)
    table = pd.DataFrame(rows).add_prefix("x").assign(label=np.arange(len(rows)) % 2)
    assert units(loaded(saved(table))) == 40


@given(st.integers(0, 999))
def test_rows_that_are_equal_by_chance_stay_apart(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(3, size=(300, 5))).add_prefix("x")
    table = table.assign(age=rng.integers(20, 30, 300), label=rng.integers(2, size=300))
    assert table.drop(columns="label").duplicated().any()
    assert units(loaded(saved(table))) == 300


def test_neither_blank_images_nor_a_placeholder_join_the_patients():
    x = np.random.default_rng(0).integers(256, size=(60, 4, 4), dtype=np.uint8)
    np.savez("blank.npz", x=np.where((np.arange(60) % 3 == 0)[:, None, None], 0, x), y=WHO % 2)
    assert units(loaded("blank.npz")) == 60
    wide = pd.DataFrame(x.reshape(60, -1)).add_prefix("x").assign(label=WHO % 2, patient_id=WHO)
    wide.iloc[::12, :16] = np.arange(16, dtype=np.uint8)
    assert units(loaded(saved(wide))) == 20
