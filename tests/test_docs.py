"""The manual's commands, Python and TOML are run, and its links lead somewhere."""

import ast
import doctest
import re
import runpy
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
from fedpeel.comparison.sweeps import only, trials
from fedpeel.config import sources
from fedpeel.deployment.site.settings import Site
from fedpeel.experiment import Experiment, gather
from fedpeel.report import run_page
from fedpeel.testing import harness

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INDEX = ROOT / "examples/papers/README.md"
FILE_NAME = re.compile(r"# (\w+\.py)\n")
"""The first line of a Python block that the reader saves, for the page's commands to use."""


def blocks_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def blocks(language):
    found = [(page, block) for page in PAGES for block in blocks_in(page, language)]
    return [pytest.param(text, id=page.stem) for page, text in found if not FILE_NAME.match(text)]


@pytest.fixture
def without_run_reports(monkeypatch):
    """Drawing a report takes longer than a tiny run, and reports have their own tests."""
    for home in (report, probe, run_page, jobs):
        monkeypatch.setattr(home, "write_report", Mock())


@pytest.mark.parametrize("block", blocks("python"))
@pytest.mark.usefixtures("without_run_reports", "undrawn")
def test_python_runs(block, monkeypatch, capsys):
    for name in ("run", "compare"):
        real = getattr(fedpeel, name)
        monkeypatch.setattr(fedpeel, name, lambda real=real, **given: real(**TINY | given))
    exec(block, {"__name__": "__main__"})
    assert capsys.readouterr().out


def test_the_examples_in_docstrings_are_valid_python():
    text = "\n".join(blocks_in(ROOT / "docs/python.md", "pycon"))
    examples = doctest.DocTestParser().get_examples(text)
    assert examples
    for example in examples:
        ast.parse(example.source)


@pytest.mark.parametrize("block", blocks("toml"))
def test_toml_is_a_valid_experiment(block):
    Path("example.toml").write_text(block)
    found = trials(gather(Path("example.toml"), {}))
    assert "fedprox" in {trial.experiment.strategy.name for trial in found}


def test_a_sites_files_in_the_manual_are_valid():
    for page in PAGES:
        titled = re.findall(
            r'^```toml title="(.*?)"\n(.*?)^```', page.read_text("utf-8"), re.M | re.S
        )
        for name, text in titled:
            Path(name).write_text(text)
    Path("ca.crt").touch()
    site = Site.read(Path(), {})
    assert (site.settings.data.study.label.event, site.policy().dp.epsilon) == ("yes", 8)


@pytest.mark.parametrize("page", [PAGES[0], ROOT / "CHANGELOG.md", INDEX], ids=lambda at: at.stem)
def test_links_from_outside_the_manual_lead_to_a_file_and_a_heading(page):
    """`make docs` checks the links in the manual's own pages."""
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_ci_calls_the_readmes_test_command():
    assert "make test" in blocks_in(PAGES[0], "sh")[0].splitlines()
    assert "make test" in (ROOT / ".ci/run").read_text()


FILES = sorted([*ROOT.glob("benchmarks/*.toml"), *ROOT.glob("examples/papers/*.toml")])


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_each_experiment_file_loads(file):
    count = len(trials(without_options(gather(file, {}))))
    is_a_comparison = not file.read_text("utf-8").startswith("# fedpeel run")
    assert (count > 1) == is_a_comparison


@pytest.mark.parametrize("file", sorted(INDEX.parent.glob("*.toml")), ids=lambda file: file.stem)
def test_each_papers_file_runs_at_a_tiny_size(file, belongings):
    """The paper's own method runs with every setting of the file except the sizes."""
    flat = without_options(gather(file, {}))
    flat |= {"data": str(belongings / "images"), "data.size": 16, "clients": 4, "seed": 0}
    flat |= SHRUNK
    if "peeled" in file.stem:
        flat |= {"analysis.every": 2, "analysis.clients": 1}
    if "model" in flat:
        flat |= {"model": "mixed" if flat["model"] == "htfe8" else "resnet4"}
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
        flat = cli._settings(shlex.split(command))
        names = CompareOptions.from_table({"only": flat.get("only", ())}).only
        assert only(trials(without_options(flat)), names), command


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
    names = generate.public_names().items()
    assert [name for name, thing in names if not generate.description(name, thing)] == []
    assert [key for key, _, about in listing.keys(Experiment, "") if not about] == []


def test_every_error_is_given_a_code():
    errors = [
        (place, call)
        for place, call in generate.calls_in_source()
        if re.fullmatch(r"(\w+\.)?(Input|Run|Refused)Error", ast.unparse(call.func))
    ]
    assert len(errors) > 100
    uncoded = [place for place, call in errors if "code" not in [at.arg for at in call.keywords]]
    assert uncoded == []


def test_a_docstrings_sections_become_markdown():
    docstring = (
        "Add up\n<all> of it.\n\n"
        "Args:\n    first: One\n        number.\n    **rest: More.\n\n"
        "Returns:\n    The sum.\n\n"
        "Example:\n    >>> add(1)\n    1"
    )
    assert generate.docstring_as_markdown(docstring) == [
        "Add up &lt;all> of it.",
        "| argument | meaning |\n| --- | --- |\n| `first` | One number. |\n| `**rest` | More. |",
        "**Returns:** The sum.",
        "```pycon\n>>> add(1)\n1\n```",
    ]


def commands_in(page):
    lines = "".join(blocks_in(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fedpeel ")]


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """The files and runs that the manual's commands assume a reader has."""
    home, rng = tmp_path_factory.mktemp("reader"), np.random.default_rng(0)
    for at in range(96):
        folder = home / "images" / "abcd"[at % 4] / str(at // 4 % 2)
        folder.mkdir(parents=True, exist_ok=True)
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
# The commands behind the measured figures take hours. The files that they name are loaded above.
MEASURED = ("results", "speed", "leaderboards")
NEEDS_A_SERVER = "without-docker"
HAVE_THEIR_OWN_TEST = ("hospitals", "language-models")
LEFT_OUT = (*MEASURED, NEEDS_A_SERVER, *HAVE_THEIR_OWN_TEST)
RUN = [page for page in PAGES if commands_in(page) and not page.stem.startswith(LEFT_OUT)]


@pytest.mark.parametrize("page", RUN, ids=lambda page: page.stem)
@pytest.mark.usefixtures("without_run_reports")
def test_commands_run(page, belongings, call, monkeypatch):
    """Each experiment is checked as it is written, and then run at a tiny size."""
    shutil.copytree(belongings, ".", dirs_exist_ok=True)
    for block in blocks_in(page, "python"):
        if named := FILE_NAME.match(block):
            Path(named[1]).write_text(block)
    as_written = cli._settings

    def shrunk(words):
        flat = as_written(words)
        trials(without_options(flat))
        if "clients" in flat:
            flat |= {"clients": 4}
        if flat.get("model") in ("resnet18", "htfe2"):
            of_the_model = "strategy.parameters", "model.weights"
            flat = {key: flat[key] for key in flat if key not in of_the_model} | {"model": "cnn"}
        if flat.get("strategy") == "fedar":
            flat |= {"strategy.encoder": "random"}
        rounds = 2 if "history" in flat else 1  # a landscape needs a path
        return flat | SHRUNK | {"data": str(belongings / "images"), "seed": 0, "rounds": rounds}

    monkeypatch.setattr(cli, "_settings", shrunk)
    monkeypatch.setattr("fedpeel.doctor.examine", Mock(return_value=0))  # it has its own tests
    for home in (report, index):
        monkeypatch.setattr(home, "write_comparison", Mock())
    smaller = {"data=cifar100": "data=images", "rounds=50": "rounds=3"}
    for words in commands_in(page):
        words = [smaller.get(word, word) for word in words]
        if words[0] == "landscape":
            words += ["points=3", "samples=8"]
        if "protocol=l-dawa" in words:
            words.append("epochs=2")
        status, _, errors = call(*words)
        assert status == 0, (words, errors)


@pytest.mark.usefixtures("undrawn")
def test_the_hospitals_tutorial_gives_what_it_shows(call):
    page, printed = ROOT / "docs/hospitals.md", ""
    runpy.run_path(ROOT / "examples/hospitals/make_tables.py")
    for words in commands_in(page):
        status, out, errors = call(*words)
        assert status == 0, (words, errors)
        printed += out
    _, ratios = blocks_in(page, "text")
    assert ratios.removesuffix("...\n") in printed
    for name in re.findall(
        r"`(?:study/)?((?:figures/)?[\w-]+\.(?:pdf|csv|md|onnx|html))`", page.read_text("utf-8")
    ):
        assert Path("study", name).exists(), name
    best, study = (fedpeel.Run(name).score("auroc", "post") for name in ("best", "study"))
    assert best == pytest.approx(study, abs=0.025)
