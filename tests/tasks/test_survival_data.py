"""Times and events, from tables, arrays and functions to a batch's labels."""

import numpy as np
import pandas as pd
import pytest
from files import loaded, patients, pictures, saved
from kit import raises

from fedpeel.data import DataSettings, deal, load, load_like
from fedpeel.data.partitions import IID

TIMES = np.random.default_rng(1).permutation(60) // 2 * 1.5
EVENTS = (np.arange(60) % 3 == 0).astype(int)
WANTED = np.column_stack([TIMES, EVENTS]).tolist()


def cohort(time="time", event="event", written=(0, 1), **columns):
    follow_up = {time: TIMES, event: [written[at] for at in EVENTS]}
    return patients().drop(columns="label").assign(**follow_up | columns)


def read(table, **settings):
    return loaded(saved(table), "survival", **settings)


def targets(data):
    rows = np.arange(len(data.ids))
    return data.fitted_to({"all": {"train": rows}}).targets_of(rows)


def names(data):
    return [column.name for column in data.layout.columns]


@pytest.mark.parametrize(
    ("time", "event"),
    [
        ("time", "event"),
        ("Duration", "Status"),
        ("OS.time", "OS"),
        ("OS_MONTHS", "OS_STATUS"),
        ("Survival time (days)", "death"),
        ("futime", "DEATH_EVENT"),
    ],
)
def test_the_columns_are_found_by_their_usual_names_and_are_no_inputs(time, event):
    data = read(cohort(time, event))
    assert (names(data), targets(data).tolist()) == (["age", "weight"], WANTED)
    assert (data.guesses[:2], data.notes) == ([f"time: `{time}`", f"event: `{event}`"], [])
    assert (data.classes, data.labels.tolist()) == (["log relative risk"], EVENTS.tolist())


@pytest.mark.parametrize(
    "written",
    [
        (0.0, 1.0),
        (False, True),
        ("No", "YES"),
        ("Alive", "Dead"),
        ("censored", "event"),
        ("0:LIVING", "1:DECEASED"),
    ],
)
def test_events_are_read_in_their_usual_spellings(written):
    assert targets(read(cohort(written=written))).tolist() == WANTED


@pytest.mark.parametrize(
    ("table", "code", "recode"),
    [
        (cohort(written=(1, 2)), "data.bad-targets", ["1:censored", "2:event"]),
        (cohort(written=("well", "relapse")), "data.bad-targets", ["relapse:event", "well:0"]),
        (cohort().assign(event=np.resize([1, 0, 2], 60)), "data.bad-targets", ["2:censored"]),
        (cohort(event="censored", written=(1, 0)), "data.ambiguous", ["1:censored", "0:event"]),
    ],
)
def test_an_ambiguous_coding_is_refused_until_it_is_recoded(table, code, recode):
    label = list(table.columns[2:])
    with raises(code, "data.recode"):
        read(table, label=label)
    assert targets(read(table, label=label, recode=recode)).tolist() == WANTED


@pytest.mark.parametrize(
    ("table", "settings", "code", "named"),
    [
        (cohort(duration=TIMES), {}, "data.ambiguous", "data.label=[TIME,EVENT]"),
        (cohort(status=EVENTS), {}, "data.ambiguous", "`status`"),
        (cohort(time="t", label=EVENTS), {}, "data.no-targets", "data.label=[TIME,EVENT]"),
        (cohort(), {"label": "event"}, "data.bad-setting", "two columns"),
        (cohort(), {"label": ["time", "time"]}, "data.bad-setting", "two columns"),
        (cohort(), {"label": ["event", "time"]}, "data.bad-targets", "time first"),
        (cohort(), {"features": ["age", "time"]}, "data.bad-setting", "`time`"),
        (cohort(), {"categorical": ["event"]}, "data.bad-setting", "`event`"),
        (cohort().assign(time=TIMES - 2), {}, "data.bad-targets", "4 negative times"),
        (cohort().assign(time="2020-01-31"), {}, "data.bad-targets", "2020-01-31"),
        (cohort(written=(0, 0)), {}, "data.no-events", "censored"),
        (cohort(split=np.where(EVENTS, "test", "train")), {}, "data.no-events", "training"),
    ],
)
def test_unusable_follow_up_is_refused_with_its_cause(table, settings, code, named):
    with raises(code, named):
        read(table, **settings)


def test_a_site_may_have_no_events():
    settings = DataSettings(name=saved(cohort(written=(0, 0))))
    assert not load(settings, 0, part=True, target="survival").labels.any()


def test_a_row_without_its_time_or_event_is_left_out():
    table = cohort(written=("no", "yes"))
    table.loc[0, "time"], table.loc[1, "event"] = np.nan, "n/a"
    data = read(table)
    assert targets(data).tolist() == WANTED[2:]
    assert "2 samples" in data.notes[0]


def test_other_outcomes_among_the_inputs_are_pointed_out():
    other = np.random.default_rng(2).random(60).round(3)
    assert "`pfi_time`" in read(cohort(pfi_time=other), label=["time", "event"]).notes[0]
    assert names(read(cohort(pfi_time=other), drop=["pfi_time"])) == ["age", "weight"]
    with raises("data.ambiguous", "`fate`"):
        read(cohort(fate=np.where(EVENTS, "lost", "kept")))


def test_times_that_float32_cannot_tell_apart_keep_their_order_and_ties():
    times = 1.7e9 + TIMES
    found = targets(read(cohort().assign(time=times)))
    assert found.dtype == np.float32
    assert np.array_equal(*(np.sign(np.subtract.outer(at, at)) for at in (found[:, 0], times)))
    assert found[:, 0] == pytest.approx(times, rel=1e-5)


def test_held_out_splits_have_their_share_of_the_events():
    data = read(cohort())
    (share,) = deal(data, DataSettings(test=0.25, validation=0.2), IID(), 1).values()
    events = [data.labels[share[split]].mean() for split in ("train", "validation", "test")]
    assert events == pytest.approx([1 / 3] * 3)


def test_new_data_may_name_its_columns_otherwise():
    trained = read(cohort()).fitted_to({"all": {"train": np.arange(60)}})
    new = DataSettings(name=saved(cohort("os_time", "death", ("alive", "dead")), "new.csv"))
    assert targets(load_like(new, trained.preparation, trained.classes)).tolist() == WANTED


def samples():
    return [(np.float32([at, 1]), (time, bool(event))) for at, (time, event) in enumerate(WANTED)]


def test_arrays_functions_and_tables_of_images_give_the_same_targets():
    np.savez("a.npz", x=np.random.default_rng(0).normal(size=(60, 3)), y=WANTED)
    files = [f"{row}.png" for row in range(60)]
    pictures(".", *files)
    table = saved(pd.DataFrame({"image": files, "time": TIMES, "event": EVENTS}))
    for name in ("a.npz", f"{__file__}:samples", table):
        assert targets(loaded(name, "survival")).tolist() == WANTED


@pytest.mark.parametrize(
    ("y", "named"), [(TIMES, "two numbers"), (np.column_stack([TIMES, EVENTS + 1]), "data.recode")]
)
def test_arrays_that_are_no_times_and_events_are_refused(y, named):
    np.savez("a.npz", x=np.zeros((60, 3)), y=y)
    with raises("data.bad-targets", named):
        loaded("a.npz", "survival")


def test_a_schemas_range_is_the_times_and_scales_nothing():
    schema = 'label.column = ["time", "event"]\ncolumns.age.range = [0, 120]\n'
    table = cohort(written=("alive", "dead"))
    file = saved(f"{schema}label.range = [0, 50]", "study.toml")
    assert targets(read(table, schema=file)).tolist() == WANTED
    assert DataSettings(schema=file).study.scaling("survival").target.means == ()
    with raises("data.schema-mismatch", "`time`"):
        read(table, schema=saved(f"{schema}label.range = [0, 9]", "short.toml"))
    with raises("data.bad-schema", "label.classes"):
        read(table, schema=saved(f"{schema}label.classes = [0, 1]", "classes.toml"))


@pytest.mark.parametrize(
    ("table", "target", "label", "code"),
    [
        (cohort(), "class", None, "data.no-targets"),
        (cohort(), "numbers", None, "data.no-targets"),
        (cohort(), "class", "event", "data.ambiguous"),
        (cohort(event="outcome"), "class", None, "data.ambiguous"),
        (cohort(), "numbers", "time", "data.ambiguous"),
    ],
)
def test_other_tasks_point_to_survival(table, target, label, code):
    with raises(code, "task=survival"):
        loaded(saved(table), target, label=label)


@pytest.mark.parametrize("settings", [{"drop": ["time"]}, {"features": ["age", "time"]}])
def test_the_event_can_be_classified_once_the_times_role_is_settled(settings):
    assert loaded(saved(cohort()), label="event", **settings).classes == ["0", "1"]


def test_a_time_and_a_status_beside_another_label_are_ordinary_inputs():
    data = loaded(saved(patients(duration=TIMES, status=EVENTS)))
    assert (names(data), data.notes) == (["age", "duration", "status", "weight"], [])
