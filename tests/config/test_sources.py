import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st
from kit import ROOT, raises

from fedpeel import InputError
from fedpeel.config.sources import Sweep, flatten, parse_words
from fedpeel.experiment import Experiment, gather
from fedpeel.strategies import FedProx

FILE = """\
batch-size = 8
augment = ["flip", "crop"]
data = { name = "café", limit = 100 }

[strategy]
name = "fedprox"
mu = 0.1
"""
WORDS = "batch-size=8 augment=[flip,crop] data=café data.limit=100 strategy=fedprox strategy.mu=0.1"


def from_words(text, file=None):
    return Experiment.from_flat(gather(file, parse_words(text.split())))


def test_a_key_is_the_same_in_a_file_on_the_command_line_and_in_python():
    Path("a.toml").write_text(FILE, "utf-8")
    keywords = {
        "batch_size": 8,
        "augment": ["flip", "crop"],
        "data": {"name": "café", "limit": 100},
    }
    for strategy in (FedProx(mu=0.1), {"name": "fedprox", "mu": 0.1}, {"name": FedProx, "mu": 0.1}):
        python = Experiment.from_flat(gather(None, flatten(keywords | {"strategy": strategy})))
        assert python == from_words(WORDS) == from_words("", Path("a.toml"))
    assert (python.batch_size, python.strategy.mu, python.data.limit) == (8, 0.1, 100)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_file_may_come_from_any_editor(encoding, line_end):
    Path("a.toml").write_bytes(FILE.replace("\n", line_end).encode(encoding))
    assert from_words("", Path("a.toml")) == from_words(WORDS)


def test_no_break_spaces_count_as_spaces_outside_quotes():
    Path("a.toml").write_text('rounds\xa0=\xa03\nout = "a\xa0b"', "utf-8")
    experiment = from_words("", Path("a.toml"))
    assert (experiment.rounds, Path(experiment.out).name) == (3, "a\xa0b")


def test_a_value_that_no_file_could_hold_is_refused_and_not_turned_into_text():
    flat = flatten({"model": {"name": lambda activation: None, "activation": object()}})
    with raises("settings.cannot-be-saved", "`activation`"):
        Experiment.from_flat(flat).as_table()


def test_paths_in_a_file_are_relative_to_it_and_those_of_words_to_the_working_directory():
    Path("study").mkdir()
    Path("study/a.toml").write_text('data = "images"\nmodel = "nets.py:build"\nout = "x"')
    flat = gather(Path("study/a.toml"), parse_words(["out=here", "partition=p.json"]))
    here = Path.cwd()
    assert flat == {
        "data": f"{here}/study/images",
        "model": f"{here}/study/nets.py:build",
        "out": f"{here}/here",
        "partition": f"{here}/p.json",
    }


def test_choosing_another_component_drops_the_settings_of_the_old_one():
    Path("a.toml").write_text(FILE, "utf-8")
    assert from_words("strategy=fedbn", Path("a.toml")).strategy.name == "fedbn"
    assert from_words("strategy=fedprox", Path("a.toml")).strategy.mu == 0.1


def test_resolved_settings_survive_toml():
    experiment = from_words(f"{WORDS} strategy.private=norm partition=dirichlet schedule=cosine")
    assert Experiment.from_table(tomllib.loads(tomli_w.dumps(experiment.as_table()))) == experiment


def test_brackets_are_a_list_and_a_bare_comma_is_a_sweep():
    flat = parse_words(["a=[1,0.5]", "b=1,0.5", "c=[x,y],[z]", "d='1,2'", "e=1e-3", "f=007"])
    assert flat == {
        "a": [1, 0.5],
        "b": [1, 0.5],
        "c": [["x", "y"], ["z"]],
        "d": "1,2",
        "e": 0.001,
        "f": "007",
    }
    assert [key for key in flat if isinstance(flat[key], Sweep)] == ["b", "c"]


@given(st.integers(-(10**20), 10**20) | st.floats(allow_nan=False, allow_infinity=False))
def test_numbers_are_read_as_python_writes_them(number):
    parsed = parse_words([f"x={number!r}"])["x"]
    assert (parsed, type(parsed)) == (number, type(number))


KEYS = [key.replace("_", "-") for key in Experiment.model_fields]
KEYS += [
    "data.size",
    "strategy.mu",
    "model.widths",
    "partition.seed",
    "lr.x",
    "analysis.every",
    ".",
]


@given(st.dictionaries(st.sampled_from(KEYS), st.text("01-.,[]'e= aé{", max_size=6), max_size=2))
def test_any_words_give_an_experiment_or_a_message(pairs):
    with suppress(InputError):
        words = [f"{key}={value}" for key, value in pairs.items()]
        assert Experiment.from_flat(gather(None, parse_words(words))).rounds >= 1


def test_a_file_past_the_size_limit_is_refused():
    Path("a.toml").write_text("#" * 1_000_001)
    with raises("settings.file-too-large", "1 MB"):
        from_words("", Path("a.toml"))


@pytest.mark.parametrize(
    ("words", "code", "named"),
    [
        ("rounds", "settings.not-key-value", "`rounds`"),
        ("rounds=", "settings.not-key-value", "`rounds=`"),
        ("batch_size=1 batch-size=2", "settings.repeated-key", "`batch-size`"),
        ("ronds=2", "settings.unknown-key", "`rounds`"),
        ("strategy.mu=1", "settings.unknown-key", "fedprox"),
        ("rounds=0", "settings.invalid", "`rounds=0`"),
        ("strategy=fedprx", "settings.unknown-name", "`fedprox`"),
        ("optimizer=adm", "settings.unknown-name", "`adam`"),
        ("optimizer=math:pi", "code.wrong-kind", "`math:pi`"),
        ("strategy=own.py:plain", "code.wrong-kind", "Strategy"),
        ("strategy=own.py:plan", "code.no-such-name", "`plain`"),
        ("strategy=gone.py:Own", "code.no-such-file", "gone.py"),
        ("strategy=broken.py:Own", "code.import-failed", "ZeroDivisionError"),
        ("strategy=__main__:Own", "code.not-importable", "`__main__:Own`"),
    ],
)
def test_an_unusable_word_is_refused_with_the_code_of_its_cause(words, code, named):
    Path("own.py").write_text("plain = dict")
    Path("broken.py").write_text("1 / 0")
    with raises(code, named):
        from_words(words)


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (None, "settings.no-such-file"),
        (b"# nothing", "settings.empty-file"),
        (b"rounds: 3", "settings.invalid-toml"),
        (b"PK\x03\x04", "data.not-text"),
    ],
)
def test_an_unusable_file_is_refused_with_the_code_of_its_cause(content, code):
    if content is not None:
        Path("a.toml").write_bytes(content)
    with raises(code, "a.toml"):
        from_words("", Path("a.toml"))


def test_flowers_run_config_declares_only_real_keys():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    declared = project["tool"]["flwr"]["app"]["config"].keys() - {"experiment", "set", "resume"}
    assert [key for key in declared if not Experiment.has_key(key)] == []


@pytest.mark.parametrize(
    ("old", "private", "new", "kept"),
    [
        ("fedavg", ["head"], "fedprox", ("head",)),
        ("fedavg", ["head"], "fedbn", ("norm", "head")),
        ("fedper", ["head"], "fedavg", ()),
    ],
)
def test_another_strategy_keeps_what_the_file_has_made_private(old, private, new, kept):
    Path("a.toml").write_text(f"[strategy]\nname = '{old}'\nprivate = {private}\n")
    assert Experiment.from_flat(gather(Path("a.toml"), {"strategy": new})).strategy.private == kept


@pytest.mark.parametrize(
    ("keys", "optimizer"), [({}, "adam"), ({"lr": 0.1}, "sgd"), ({"task": "regression"}, "sgd")]
)
def test_segmentation_trains_with_adam_unless_a_rate_was_chosen(keys, optimizer):
    assert Experiment.from_flat({"task": "segmentation"} | keys).optimizer == optimizer
