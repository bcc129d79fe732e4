"""The manual's commands, Python and TOML are run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path
from unittest.mock import Mock

import generate
import numpy as np
import pytest
from kit import ROOT, TINY, play
from PIL import Image

import fedpeel
from fedpeel import cli
from fedpeel.cli.commands import listing, probe, report
from fedpeel.comparison import index, jobs
from fedpeel.comparison.runner import CompareOptions
from fedpeel.comparison.sweeps import trials
from fedpeel.config import sources
from fedpeel.experiment import Experiment, gather
from fedpeel.report import run_page
from fedpeel.testing import harness

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INDEX = ROOT / "examples/papers/README.md"


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.M | re.S)
    found = [(page, block) for page in PAGES for block in pattern.findall(page.read_text("utf-8"))]
    return [pytest.param(block, id=page.stem) for page, block in found]


@pytest.mark.parametrize("block", blocks("python"))
@pytest.mark.usefixtures("undrawn")
def test_python_runs(block, monkeypatch):
    for name in ("run", "compare"):
        real = getattr(fedpeel, name)
        monkeypatch.setattr(fedpeel, name, lambda real=real, **given: real(**TINY | given))
    exec(block, {"__name__": "__main__"})
    reports = list(Path("runs").glob("*/report.html"))
    assert len(reports) == 1


@pytest.mark.parametrize("block", blocks("toml"))
def test_toml_is_a_valid_experiment(block):
    Path("example.toml").write_text(block)
    found = trials(gather(Path("example.toml"), {}))
    assert "fedprox" in {trial.experiment.strategy.name for trial in found}


@pytest.mark.parametrize("page", [*PAGES, INDEX], ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [
                heading.lower().replace(" ", "-").replace("'", "") for heading in headings
            ]


FILES = sorted([*ROOT.glob("benchmarks/*.toml"), *ROOT.glob("examples/papers/*.toml")])


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_each_experiment_file_loads(file):
    count = len(trials(without_options(gather(file, {}))))
    assert count == 1 if file.read_text("utf-8").startswith("# fedpeel run") else count > 2


@pytest.mark.parametrize("file", sorted(INDEX.parent.glob("*.toml")), ids=lambda file: file.stem)
def test_each_papers_file_runs_at_a_tiny_size(file, belongings):
    """The paper's own method, with every setting of the file but for the sizes."""
    flat = without_options(gather(file, {}))
    flat |= {"data": str(belongings / "images"), "data.size": 16, "clients": 4, "seed": 0}
    flat |= SHRUNK | {"analysis.every": 2 * ("peeled" in file.stem), "analysis.clients": 1}
    if "model" in flat:
        deep = flat["model"] != "htfe8"
        flat |= {"model": "resnet4" if deep else "mixed"}
    found = [trial.experiment for trial in trials(flat)]
    own = next((each for each in found if each.strategy.name in file.stem), found[0])
    table = own.as_table() | {"out": "run"}
    if own.strategy.name == "fedar":
        table["strategy"]["encoder"] = "random"
    assert harness.play(sources.flatten(table)).summary["status"] == "finished"


def without_options(flat):
    return {key: value for key, value in flat.items() if not CompareOptions.has_key(key)}


def test_each_command_of_the_papers_index_loads(monkeypatch):
    monkeypatch.chdir(INDEX.parent)
    commands = re.findall(r"`([\w-]+\.toml [^`]*)`", INDEX.read_text("utf-8"))
    assert len(commands) > 20
    for command in commands:
        assert trials(without_options(cli._settings(command.split()))), command


@pytest.mark.parametrize("name", ["label-skew", "domain-skew"])
def test_a_leaderboard_has_a_row_for_each_method_of_its_file(name):
    found = trials(without_options(gather(ROOT / f"benchmarks/{name}.toml", {})))
    page = (ROOT / "docs/leaderboards.md").read_text("utf-8")
    board = next(part for part in page.split("\n## ") if f"{name}.toml" in part)
    assert sorted(re.findall(r"^\| `([\w-]+)`", board, re.M)) == sorted({t.method for t in found})


def test_the_generated_tables_are_current():
    for page, text in generate.pages().items():
        assert page.read_text("utf-8") == text, "Run docs/generate.py."


def test_every_public_name_and_key_has_a_description():
    assert [name for name, about, _ in generate.python_names() if not about] == []
    assert [key for key, _, about in listing.keys(Experiment, "") if not about] == []


def commands_in(page):
    text = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
    lines = text.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fedpeel ")]


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """All that the manual's commands take a reader to have."""
    home, rng = tmp_path_factory.mktemp("reader"), np.random.default_rng(0)
    for at in range(96):
        (folder := home / "images" / "abcd"[at % 4] / str(at // 4 % 2)).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype="uint8")).save(folder / f"{at}.png")
    for name in ("new-images", "new-site"):
        shutil.copytree(home / "images/a", home / name)
    Image.new("RGB", (9, 9)).save(home / "photo.jpg")
    (home / "experiment.toml").write_text("rounds = 1")
    (home / "my.py").write_text(
        "from fedpeel import Strategy as MyMethod\n"
        "from fedpeel.testing.toys import network as build\n"
        "from flwr.serverapp.strategy import FedAvg as MySubclass\n"
    )
    play(home / "DIR", model="small-convnet", **SHRUNK | {"data": home / "images"})
    for name in ("runs/NAME", "runs/A", "runs/B", "runs/C"):
        play(home / name, **SHRUNK | {"data": home / "images", "seed": ord(name[-1])})
    return home


SHRUNK = {"data.size": 16, "rounds": 2, "epochs": 1, "evaluate.every": 99, "analysis.every": 0}
SHRUNK |= {"engine": "inline", "threads": 1}
# The commands that give figures take hours as they stand, and the files that they name are loaded.
RUN = [
    page
    for page in PAGES
    if commands_in(page) and page.stem not in ("results", "speed", "leaderboards")
]


@pytest.mark.parametrize("page", RUN, ids=lambda page: page.stem)
def test_commands_run(page, belongings, call, monkeypatch):
    """Each experiment is checked as it is written, and then run at a tiny size, without figures."""
    shutil.copytree(belongings, ".", dirs_exist_ok=True)
    as_written = cli._settings

    def shrunk(words):
        flat = as_written(words)
        trials(without_options(flat))
        small = {"clients": 4} if "clients" in flat else {}
        if flat.get("model") in ("resnet18", "htfe2"):
            of_the_model = "strategy.parameters", "model.weights"
            flat = {key: flat[key] for key in flat if key not in of_the_model} | {"model": "cnn"}
        if flat.get("strategy") == "fedar":
            flat |= {"strategy.encoder": "random"}
        return flat | SHRUNK | small | {"data": str(belongings / "images"), "seed": 0}

    monkeypatch.setattr(cli, "_settings", shrunk)
    monkeypatch.setattr("fedpeel.doctor.examine", Mock(return_value=0))  # it has its own tests
    for home, name in (
        (report, "write_report"),
        (report, "write_comparison"),
        (probe, "write_report"),
        (run_page, "write_report"),
        (jobs, "write_report"),
        (index, "write_comparison"),
    ):
        monkeypatch.setattr(home, name, Mock())
    for words in commands_in(page):
        tiny = {"data=cifar100": "data=images", "rounds=50": "rounds=3"}
        more = ["points=3", "samples=8"] * (words[0] == "landscape")
        more += ["epochs=2"] * ("protocol=l-dawa" in words)
        status, _, errors = call(*[tiny.get(word, word) for word in words], *more)
        assert status == 0, (words, errors)
