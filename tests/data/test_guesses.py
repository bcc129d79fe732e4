"""What is taken for the label, the sites and the split is said, and so is what else could be."""

import re

import numpy as np
import pytest
from files import fitted, inputs, kinds, loaded, patients, pictures, places, saved
from hypothesis import given
from hypothesis import strategies as st
from kit import raises

from fedpeel.data import codings, prepare
from fedpeel.data.tables.summaries import without_summaries

TABLE = patients()
TWO, THREE = ["a", "b"] * 30, ["x", "y", "z"] * 20
SPLIT = ["train", "train", "test"] * 20


def says(data, pattern):
    return any(re.search(pattern, note) for note in data.notes)


@pytest.mark.parametrize(
    ("columns", "guess", "note", "cure"),
    [
        ({"Final Diagnosis": TWO}, "label: `label` (or `Final Diagnosis`)", "is an input", "label"),
        ({"site": TWO, "hospital": THREE}, "sites: `site` (or `hospital`)", "data.domain", "site"),
        ({"center": [0, 1, 2] * 20}, "sites: none (or `center`)", "No column is", "center"),
        ({"centre_id": THREE}, "sites: none (or `centre_id`)", "is not used", "centre_id"),
        ({"fold": [0, 1, 2] * 20}, "split: none (or `fold`)", "data.split", None),
        ({"use": [f"{at}_1" for at in SPLIT]}, "split: none (or `use`)", "data.split", None),
    ],
)
def test_a_column_that_could_have_a_role_is_named_until_a_key_settles_it(
    columns, guess, note, cure
):
    name = saved(TABLE.assign(**columns))
    assert guess in loaded(name).guesses
    assert says(loaded(name), f"`{[*columns][-1]}` could be meant") and says(loaded(name), note)
    settled = {"label" if cure == "label" else "domain": cure} if cure else {"drop": [*columns]}
    assert loaded(name, **settled).notes == []


def test_sites_under_any_name_are_offered_where_their_rows_come_in_blocks():
    data = loaded(saved(TABLE.assign(ort=sorted(THREE), y=TABLE.weight / 7 + np.arange(60))))
    assert (data.guesses, data.notes) == (["label: `label`", "sites: none (or `ort`)"], [])


def test_the_commands_show_the_guesses_from_the_cache_too(call, undrawn):
    name = saved(TABLE.assign(site=TWO, part=SPLIT))
    line = "guessed   label: `label`; sites: `site`; split: `part`\n"
    assert line in call("data", f"data={name}")[1]
    assert line in call("run", f"data={name}", "engine=inline", "rounds=1", "analysis.every=0")[1]


@pytest.mark.parametrize("column", ["split", "fold", "Verwendung"])
@pytest.mark.parametrize("word", ["test", "holdout", "Held-out", "Test.", "\uff54est"])
def test_a_column_of_splits_is_the_split_under_any_name(column, word):
    data = loaded(saved(patients(600, **{column: ["train"] * 590 + [word] * 10})))
    assert (data.splits.tolist(), data.notes) == ([0] * 590 + [2] * 10, [])
    assert set(kinds(data)) == {"age", "weight"}


def test_trains_among_cars_are_no_split_and_two_splits_need_a_choice():
    assert "vehicle" in kinds(loaded(saved(TABLE.assign(vehicle=["train", "car"] * 30))))
    with raises("data.bad-value", "line 2", "`split`"):
        loaded(saved(TABLE.assign(split=["eval", "train"] * 30)))
    name = saved(TABLE.assign(first=SPLIT, second=SPLIT[::-1]))
    with raises("data.ambiguous", "first, second", "data.split"):
        loaded(name)
    assert loaded(name, split="second", drop="first").splits.tolist() == [2, 0, 0] * 20


@pytest.mark.parametrize(
    "leak",
    [
        TABLE.label * 100 + TABLE.weight,
        TABLE.weight.where(TABLE.label == 1),
    ],
    ids=["a threshold", "whether it is missing"],
)
def test_an_input_that_alone_predicts_the_label_is_named(leak):
    name = saved(TABLE.assign(after=leak))
    assert says(loaded(name), "alone predicts the label: `after`\\.")
    assert not says(loaded(name, features=["age", "after"]), "alone")


def test_a_quantity_in_another_unit_gives_it_away_and_a_mere_correlate_does_not():
    table = patients(400).assign(label=lambda own: own.weight * 2.2)
    table["girth"] = table.weight + np.random.default_rng(1).normal(0, 4, 400)
    assert says(loaded(saved(table), "numbers"), "the label: `weight`\\.")


def test_no_input_of_a_real_table_is_accused():
    from sklearn.datasets import load_breast_cancer, load_iris, load_wine

    for load in (load_breast_cancer, load_iris, load_wine):
        assert loaded(saved(load(as_frame=True).frame)).notes == []


@pytest.mark.parametrize(
    ("names", "sites"),
    [
        (["data_2024_north", "data_2024_south"], ["north", "south"]),
        (["batch1_north", "batch2_north", "batch1_south"], ["north", "south"]),
        (["data_2024_01_site1", "data_2024_02_site2"], ["site1", "site2"]),
        (["data-2024-a/train", "data-2024-b/train"], ["a", "b"]),
        (["north_2024", "south_2024"], ["north_2024", "south_2024"]),
        (["data_2024_jan", "data_2024_feb"], [""]),
        (["train-00000-of-00002-3f2a9c0d11", "train-00001-of-00002-beefcafe22"], [""]),
        (["part-0-1f2e3d4c-abcd-c000.snappy", "part-1-9f2e3d4c-bcde-c000.snappy"], [""]),
    ],
)
def test_a_year_or_a_batch_does_not_hide_the_site_in_a_files_name(names, sites):
    for seed, name in enumerate(names):
        saved(patients(seed=seed), f"set/{name}.csv")
    data = loaded("set")
    assert (data.domain_names, data.notes) == (sites, [])
    assert ("sites: the files' names" if any(sites) else "sites: none, so 2 files are joined") in (
        data.guesses
    )


def test_one_sites_years_are_refused_until_a_key_says_what_they_are():
    for name in ("north_2023", "north_2024", "south_2024"):
        saved(TABLE, f"set/{name}.csv")
    with raises("data.ambiguous", "north_2023, north_2024", "data.years"):
        loaded("set")
    assert loaded("set", years="join").domain_names == ["north", "south"]
    assert len(loaded("set", years="apart").domain_names) == 3


@pytest.mark.parametrize("name", ["after", "diagnosis"])
def test_the_label_in_other_words_is_refused_as_an_input(name):
    file = saved(TABLE.assign(**{name: TABLE.label.map({0: "home", 1: "ward"})}))
    with raises("data.ambiguous", f"`{name}`", "data.drop"):
        loaded(file)
    assert set(kinds(loaded(file, drop=name))) == {"age", "weight"}
    assert name in kinds(loaded(file, features=["age", name]))


NAMED = TABLE.assign(kind=["Partial", "Wedge"] * 30)[["kind", "age", "weight", "label"]]
CLEAN = NAMED.to_csv(index=False)


def line(word, rows=TABLE, statistic="sum"):
    return f"{word},{','.join(f'{value:g}' for value in rows.agg(statistic))}\n"


@pytest.mark.parametrize(
    "below",
    [
        line("Total") + line("Average", statistic="mean"),
        line("Mean:", statistic="mean"),
        "".join(line(at, statistic=at) for at in ("min", "max", "mean", "std", "median")),
        "Grand Total,,4000,\n",
        line("Итого"),
        line(""),
    ],
)
def test_summaries_below_the_samples_are_passed_over(below):
    data = loaded(saved(CLEAN + below))
    assert (data.digest, len(data.notes)) == (loaded(saved(CLEAN, "clean.csv")).digest, 1)
    assert says(data, "summar.* in lines? 62")


def test_subtotals_are_passed_over():
    lines = CLEAN.splitlines(keepends=True)
    text = "".join([*lines[:31], line("North total", TABLE[:30]), *lines[31:]])
    data = loaded(saved(text + line("South total", TABLE[30:]) + line("Total")))
    assert data.digest == loaded(saved(CLEAN, "clean.csv")).digest
    assert says(data, "lines 32, 63, 64")


@pytest.mark.parametrize("word", ["Total", "Total hip", "Max", "N", "Average"])
@pytest.mark.parametrize("rows", [[59], [5, 59], range(60)])
def test_a_sample_that_begins_like_a_summary_is_kept(word, rows):
    table = NAMED.copy()
    table.loc[rows, "kind"] = word
    data = loaded(saved(table))
    assert (len(data.ids), data.notes) == (60, [])


def test_reviews_that_speak_of_a_total_are_kept_in_a_table_that_is_sorted_by_label():
    rows = ["fine,7,0"] * 300 + ["a total waste,8,1", "total junk,9,1"] * 20
    assert len(loaded(saved("\n".join(["text,stars,label", *rows]))).ids) == 340


@given(st.lists(st.lists(st.sampled_from(["Total", "mean", "", "1", "9", "0.5", "a"]), min_size=1)))
def test_each_row_is_a_sample_or_is_reported_and_keeps_its_order(cells):
    rows, passed = list(enumerate(cells)), []
    kept = [place for place, _ in without_summaries(lambda: iter(rows), passed)]
    assert (kept, sorted(kept + passed)) == (sorted(kept), list(range(len(rows))))


@pytest.mark.parametrize(
    ("codes", "recode"),
    [
        (("B", "M"), ["B:0", "M:1"]),
        ((1, 2), ["south/1:0", "south/2:1"]),
    ],
)
def test_sites_that_code_the_label_differently_are_named_and_can_be_joined(codes, recode):
    for folder, south in (("clean", (0, 1)), ("set", codes)):
        saved(TABLE, f"{folder}/north.csv")
        saved(TABLE.assign(label=[south[at] for at in TABLE.label]), f"{folder}/south.csv")
    with raises("data.sites-disagree", "north has (0, 1) and south has", "data.recode"):
        loaded("set")
    assert loaded("set", classes="all").notes == []
    joined = loaded("set", recode=recode)
    assert (joined.digest, joined.notes) == (loaded("clean").digest, [])
    with raises("data.no-such-class", "`maybe`"):
        loaded("set", recode="maybe:1")


def test_label_skew_is_no_coding_and_two_codes_for_yes_are_one_class():
    assert codings.doubts_on({"a": "xy", "b": "yz", "c": "zw", "d": "v"}) == []
    data = loaded(saved(TABLE.assign(label=[0, 1, "no", "yes"] * 15)))
    assert (data.classes, data.labels.tolist()) == (["no", "yes"], [0, 1] * 30)


def test_percentages_beside_fractions_are_named_within_a_file_and_across_files():
    shares = [f"0.{at}" for at in range(30, 90)]
    percent = [f"{at}%" for at in range(30, 90)]
    clean = fitted(saved(TABLE.assign(ef=shares), "clean.csv"))
    name = saved(TABLE.assign(ef=[percent[0], *shares[1:]]))
    with raises("data.ambiguous", "`ef` has `30%` beside `0.31`", "data.percent"):
        loaded(name)
    settled = fitted(name, percent="fraction")
    assert (inputs(settled) == pytest.approx(inputs(clean)), settled.notes) == (True, [])
    row = {"age": TABLE.age[1], "weight": TABLE.weight[1], "ef": "31%"}
    assert prepare(settled.preparation, row)[0] == pytest.approx(inputs(clean)[1])
    assert loaded(saved(TABLE.assign(ef=["30%", 1, *range(32, 89), 31.5]))).notes == []
    saved(TABLE.assign(ef=shares), "set/north.csv")
    saved(TABLE.assign(ef=percent), "set/south.csv")
    for target, keys in (("class", {}), ("numbers", {"label": "ef"})):
        with raises("data.ambiguous", "data.percent"):
            loaded("set", target, **keys)


@pytest.mark.parametrize("censored", [2, 50])
@pytest.mark.parametrize("spelled", ["<5", "≤ 5", "<=5.0"])
def test_a_censored_value_is_its_limit_and_is_counted(censored, spelled):
    measured = [6 + at % 4 for at in range(60 - censored)]
    data = fitted(saved(TABLE.assign(crp=[spelled] * censored + measured)))
    clean = fitted(saved(TABLE.assign(crp=[5] * censored + measured), "clean.csv"))
    assert (data.digest, says(data, f"limit: {censored} in crp")) == (clean.digest, True)
    with raises("data.bad-targets", "`crp`"):
        loaded("table.csv", "numbers", label="crp")


@pytest.mark.parametrize(
    "bands", [["<30", "30-40", ">40"], ["<5", ">=5", "<5"], ["0", "1-2", ">2"]]
)
def test_bands_stay_categories(bands):
    assert kinds(loaded(saved(TABLE.assign(band=bands * 20))))["band"] == "category"


def test_patients_below_the_classes_are_pointed_out_and_become_groups():
    names = [f"{['benign', 'malign'][at % 2]}/P{at}/{n}.png" for at in range(6) for n in "ab"]
    pictures("set", *names)
    with raises("data.ambiguous", "data.folders=class/group"):
        loaded("set")
    assert len(loaded("set", folders="site/class").classes) == 6
    data = loaded("set", folders="class/group")
    assert (data.classes, data.domain_names, data.notes) == (["benign", "malign"], [""], [])
    assert data.groups.tolist() == [0, 0, 2, 2, 4, 4, 1, 1, 3, 3, 5, 5]


def test_deeper_folders_are_read_once_their_levels_are_named():
    pictures("set", "n/train/a/P1/40X/1.png", "s/test/b/P2/40X/1.png")
    with raises("data.layout", "data.folders=site/class/group"):
        loaded("set")
    with raises("data.layout", "5 folders", "data.folders=class/any"):
        loaded("set", folders="class/any")
    found = places(loaded("set", folders="site/class/group/any"))
    assert [*found.values()] == [("train", "n", "a"), ("test", "s", "b")]
