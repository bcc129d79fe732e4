import csv
import gzip
import json
import math
from pathlib import Path
from uuid import uuid4

import numpy as np
import pandas as pd
import pytest
from files import fitted, inputs, kinds, loaded, saved
from hypothesis import given
from hypothesis import strategies as st
from kit import raises
from PIL import Image

from fedpeel import InputError
from fedpeel.data import SPLITS, DataSettings, Preparation, statistics
from fedpeel.data.tables import cells
from fedpeel.data.tables.columns import Cells
from fedpeel.data.tables.formats import open_tables

CLEAN = """\
age,city,income,label
30,Köln,1200.5,no
40,Paris,-15.25,yes
50,Köln,3400,no
60,Zürich,80,yes
"""


def frame(rows=24, **columns):
    table = {"size": [row % 5 for row in range(rows)], "label": ["a", "b"] * (rows // 2)}
    return saved(pd.DataFrame(table | columns).to_csv(index=False))


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FRAME = pd.DataFrame(list(csv.DictReader(CLEAN.splitlines()))).astype({"age": int, "income": float})
WAYS = {
    "clean.csv": CLEAN,
    "semicolons.csv": GERMAN,
    "thousands.csv": GERMAN.replace("1200", "1.200").replace("3400", "3\xa0400"),
    "accountant.csv": CLEAN.replace("-15.25", "($15.25)").replace("3400", '"3,400"'),
    "excel.CSV": ("sep=;\n" + GERMAN).replace("\n", "\r\n").encode("cp1252"),
    "marked.csv": CLEAN.encode("utf-8-sig"),
    "unicode.txt": CLEAN.replace(",", "\t").encode("utf-16"),
    "unmarked.tsv": CLEAN.replace(",", "\t").encode("utf-16-be"),
    "mac.csv": CLEAN.replace("\n", "\r").replace("ö", "o\u0308"),
    "title.csv": "Survey of 2024,,,\nRows,4\n\n" + CLEAN.replace("no\n", "no\n\n,,,\n"),
    "groups.csv": "Person,Person,Money,Answer\n" + CLEAN,
    "units.csv": CLEAN.replace("label\n", "label\nyears,,EUR,\n") + "Total,,4665.25,\n",
    "shouting.csv": CLEAN.upper().replace("NO", "no").replace("YES", "yes").replace(",", " , "),
    "reversed.csv": FRAME.iloc[:, ::-1].to_csv(),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": FRAME.to_json(orient="records", lines=True),
    "list.json": FRAME.to_json(orient="records", indent=1),
    "typed.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", WAYS)
def test_every_way_of_saving_a_table_gives_the_same_inputs(name):
    data = fitted(saved(WAYS[name], name))
    numbers = np.array([[30, 1200.5], [40, -15.25], [50, 3400], [60, 80]])
    age, income = ((numbers - numbers.mean(0)) / numbers.std(0)).T
    assert inputs(data) == pytest.approx(np.c_[age, np.eye(3)[[0, 1, 0, 2]], income], abs=1e-6)
    assert (data.input_shape, inputs(data).dtype) == ((5,), np.float32)
    assert (data.classes, list(data.labels)) == (["no", "yes"], [0, 1, 0, 1])


@pytest.mark.parametrize(
    ("content", "code", "named"),
    [
        ("", "data.empty", ["table.csv"]),
        ("x,label\n", "data.empty", ["header"]),
        ("1,2,a\n3,4,b\n", "data.bad-header", ["line 1"]),
        ("x,X,label\n1,2,a\n", "data.bad-header", ["`x`"]),
        ("x,kind\n1,a\n2,b\n", "data.no-targets", ["data.label", "x, kind"]),
        ("x;label\n1.234;a\n2.500;b\n", "data.ambiguous", ["line 2", "`1.234`", "data.decimal"]),
        ('x,label\n"1,234",a\n2,b\n', "data.ambiguous", ["line 2", "`1,234`", "data.decimal"]),
        ("x;label\n1.5;a\n2,5;b\n", "data.ambiguous", ["`1.5`", "`2,5` in line 3"]),
        ("x,label\n1,a\nabout 2,b\n3,b\n", "data.bad-value", ["line 3", "`about 2`"]),
        ("text,label\ngood,a\nbad, sad,b\nfine,a\n", "data.bad-row", ["line 3", "3 cells"]),
        ('text,label\n"good,a\nbad,b\n', "data.bad-row", ["line 2", "quote"]),
        ("x,site,label\n1,n,a\n2,,b\n", "data.bad-value", ["line 3", "`site`"]),
        ("id,label\n1,a\n2,b\n", "data.no-inputs", ["id (an identifier)"]),
        (
            "x,y\n" + "".join(f"1,{n}.5\n" for n in range(30)),
            "data.bad-targets",
            ["`y`", "task=regression"],
        ),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(content, code, named):
    with raises(code, *named):
        loaded(saved(content))


def test_bytes_of_no_known_encoding_are_refused_with_the_setting_to_use():
    with pytest.raises(InputError, match=r"data\.encoding"):
        loaded(saved(b"x,label\n\x81,a\n"))


@pytest.mark.parametrize("start", ["хорошо".encode("cp1251"), "é".encode() + b"\xe9", b"a"])
def test_what_is_not_utf_8_is_read_as_windows_1252_with_a_warning(start):
    data = loaded(saved(b"x,label\n" + start + b",a\n" + b"u,b\n" * 60_000 + b"u,caf\xe9"))
    assert "café" in data.classes
    assert any("Windows-1252" in note and "data.encoding" in note for note in data.notes)


def test_plain_ascii_gets_no_warning_and_a_byte_order_mark_overrules_the_setting():
    assert loaded(frame()).notes == []
    data = fitted(saved(WAYS["marked.csv"]), encoding="cp1251")
    assert data.preparation.columns[1].categories == ("köln", "paris", "zürich")


@given(
    st.lists(st.text("0123456789.,-", max_size=9) | st.sampled_from(["NA", "(2)", "1e3", "a"]))
    | st.lists(st.floats() | st.none())
    | st.lists(st.integers(-(2**70), 2**70))
)
def test_a_column_reads_as_each_of_its_cells_does(values):
    column = Cells(values)
    present, numbers = column.readings
    found = [
        tuple(None if math.isnan(each) else each for each in numbers[code])
        if present[code]
        else None
        for code in column.codes
    ]
    assert found == [cells.readings(value) for value in values]


def test_a_fault_far_down_a_table_is_named_by_its_line():
    with raises("data.bad-value", "line 20002", "`few`"):
        loaded(saved("x,label\n" + "1,a\n2,b\n" * 10_000 + "few,a\n"))


def test_settings_settle_what_a_file_leaves_open():
    name = saved("x;город;label\n1.234;Москва;a\n2.500;Омск;b\n".encode("cp1251"))
    for decimal, mean in (("point", 1.867), ("comma", 1867)):
        x, city = fitted(name, decimal=decimal, encoding="cp1251").preparation.columns
        assert (x.mean, city.categories) == (pytest.approx(mean), ("москва", "омск"))


def test_nothing_is_fitted_on_held_out_rows_and_missing_values_are_flagged():
    data = loaded(saved("x,c,label\n1,u,a\n3,v,b\nNA,u,a\n1000,new,b\n,,a\n"))
    assert "Missing values: 1 in c, 2 in x" in data.notes[0]
    with pytest.raises(RuntimeError, match="fitted_to"):
        inputs(data)
    shares = {
        "a": {"train": np.array([0, 2]), "test": np.array([3])},
        "b": {"train": np.array([1])},
    }
    expected = [[1, 0, -1, 0], [0, 1, 1, 0], [1, 0, 0, 1], [0, 0, 998, 0], [0, 0, 0, 1]]
    assert inputs(data.fitted_to(shares)).tolist() == expected


@given(st.lists(st.lists(st.integers(-1000, 1000), max_size=9), min_size=1, max_size=5))
def test_merged_summaries_are_the_pooled_statistics_in_any_order(clients):
    clients = [[1e9 + value / 8 for value in own] for own in [*clients, [0, 1]]]
    layout = Preparation(kind="table", shape=(1,), columns=[{"name": "x", "kind": "number"}])
    summaries = {}
    for name, own in enumerate(clients):
        records = np.array([([value],) for value in own], [("values", "f8", (1,))])
        summaries[str(name)] = statistics.summarise(layout, records, {}, np.arange(len(own)))
    merged = statistics.merge(layout, summaries)
    pooled, (column,) = np.concatenate(clients), merged.columns
    assert column.mean == pytest.approx(pooled.mean(), abs=1e-5)
    assert column.scale == pytest.approx(pooled.std(), rel=1e-4)
    assert statistics.merge(layout, dict(reversed(summaries.items()))) == merged


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("PatientID", [row // 3 for row in range(24)], "an identifier"),
        ("entry", range(100, 124), "an identifier"),
        ("account", [700_000 + 997 * row for row in range(24)], "an identifier"),
        ("code", [f"x{row}" for row in range(24)], "an identifier"),
        ("seen", ["03/04/2021"] * 24, "dates"),
        ("label_name", ["cat", "dog"] * 12, "another label"),
        ("remark", [f"seen on day {row}" for row in range(24)], "free text"),
        ("spare", [""] * 24, "empty"),
    ],
)
def test_a_column_that_would_mislead_is_left_out_and_named(name, values, reason):
    data = fitted(frame(**{name: values}))
    assert kinds(data) == {"size": "number"}
    assert f"{name} ({reason})" in data.notes[0]


def test_columns_can_be_chosen_dropped_and_declared_as_codes():
    name = frame(entry=range(24), acid=[1.5, 2, 3] * 8, Site=["x"] * 12 + ["y"] * 12)
    assert kinds(fitted(name)) == {"acid": "number", "size": "number"}
    assert kinds(fitted(name, features="Entry")) == {"entry": "number"}
    assert kinds(fitted(name, drop="acid", categorical="size")) == {"size": "category"}
    assert (loaded(name).domain_names, loaded(name, drop="site").domain_names) == (["x", "y"], [""])
    for settings, code, named in (
        ({"drop": "acdi"}, "data.no-such-column", ["`acdi`", "`acid`"]),
        ({"features": ["label"]}, "data.bad-setting", ["`label`"]),
        ({"size": 8}, "data.unused-setting", ["data.size"]),
        ({"words": 8}, "data.unused-setting", ["data.words"]),
    ):
        with raises(code, *named):
            loaded(name, **settings)


def test_one_class_in_several_spellings_is_one_but_short_codes_differ():
    data = loaded(frame(8, label=[">50K", ">50K", ">50k.", "Aa", "AA", "1", "1.0", "NA"]))
    assert data.classes == ["1", ">50K", "AA", "Aa"]
    assert "`>50k.` as `>50K`" in data.notes[0]


def test_text_is_the_log_of_hashed_word_counts_for_good():
    # Published values of MurmurHash3: "hello" is 613153351, and "foo" is −156908512.
    name = saved('Review,stars,label\n"Hello, HELLO foo!",5,a\n,1,b\n')
    data = loaded(name)
    expected = np.zeros((2, 5000))
    expected[0, [613153351 % 5000, 156908512 % 5000]] = math.log(3), math.log(2)
    assert inputs(data) == pytest.approx(expected)
    assert "not used: stars" in data.notes[0]
    assert "no words: 1" in data.notes[1]
    both = fitted(name, text="review", features="stars", words=10)
    assert inputs(both)[0] == pytest.approx([1, 0, math.log(3), math.log(2), *[0] * 7])


@pytest.mark.parametrize(
    ("names", "splits", "domains"),
    [
        (["train.csv", "dev.tsv", "test.csv"], ["train", "validation", "test"], [""]),
        (["part-1.csv", "part-2.csv"], ["train"], [""]),
        (["site1.csv", "site2.csv"], ["train"], ["site1", "site2"]),
        (["a/train.csv", "a/test.csv", "b/train.csv"], ["train", "test"], ["a", "b"]),
    ],
)
def test_file_names_say_the_split_and_the_site(names, splits, domains):
    for name in names:
        saved(CLEAN, f"set/{name}")
    data = loaded("set")
    assert ([SPLITS[at] for at in np.unique(data.splits)], data.domain_names) == (splits, domains)
    assert len(set(data.ids)) == 4 * len(names)


def test_a_split_column_is_the_split_and_no_feature():
    data = fitted(frame(4, Split=["train", "Test", "train", "val"]))
    assert (list(data.splits), kinds(data)) == ([0, 2, 0, 1], {"size": "number"})


def test_a_table_of_paths_reads_the_images_and_notices_that_one_changes():
    saved("File Name,Class\nimages\\a.png,x\nb.png,y\n", "set/labels.csv")
    Path("set/images").mkdir()
    for shade in (10, 200):
        Image.new("L", (3, 3), shade).save("set/images/a.png")
        Image.new("L", (3, 3), 20).save("set/images/b.png")
        for name in ("set", "set/labels.csv"):
            assert loaded(name).inputs[:, 0, 0, 0].tolist() == [shade, 20]
    Path("set/images/b.png").unlink()
    with raises("data.damaged-file", "b.png: No such file"):
        loaded("set")


@given(
    st.integers(-(10**11), 10**11),
    st.sampled_from([("", "."), (",", "."), (" ", ","), (".", ","), ("'", "."), ("", ",")]),
)
def test_a_number_is_read_back_in_any_notation(cents, marks):
    text = f"{cents / 100:,.2f}".translate({ord(","): marks[0], ord("."): marks[1]})
    expected = (cents / 100, None) if marks[1] == "." else (None, cents / 100)
    assert cells.readings(text) == expected


@given(
    st.lists(st.tuples(*[st.text("ab1é ,;|\t\n\"'", max_size=9)] * 2), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_what_the_csv_module_writes_is_read_back(rows, separator, encoding):
    rows = [(f"a{first}", f"b{second}".replace("éé", "é")) for first, second in rows]
    path = Path(f"{uuid4()}.csv")
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=separator).writerows([("text", "label"), *rows])
    (table,) = open_tables(path, {"text", "label"}, DataSettings())
    (chunk,) = table.chunks(["text", "label"])
    assert list(zip(*chunk.cells.values(), strict=True)) == rows


@given(st.binary(max_size=60) | st.text('1a,;"\n{}[]:.', max_size=40), st.booleans())
def test_any_bytes_give_samples_or_a_message(content, as_json):
    start = json.dumps({"x": 1, "label": "a"}) if as_json else "x,label\n1,a"
    body = content if isinstance(content, bytes) else content.encode()
    name = saved(start.encode() + b"\n" + body, f"{uuid4()}.{'jsonl' if as_json else 'csv'}")
    try:
        assert np.isfinite(inputs(fitted(name))).all()
    except InputError as error:
        assert name in str(error)
