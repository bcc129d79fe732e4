"""The manual's Python and TOML are run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from kit import ROOT, TINY

import fedpeel
from fedpeel.comparison.sweeps import trials
from fedpeel.experiment import gather

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.M | re.S)
    found = [(page, block) for page in PAGES for block in pattern.findall(page.read_text("utf-8"))]
    return [pytest.param(block, id=page.stem) for page, block in found]


@pytest.mark.parametrize("block", blocks("python"))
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [
                heading.lower().replace(" ", "-").replace("'", "") for heading in headings
            ]


@pytest.mark.parametrize(("name", "runs"), [("fedar", 14), ("fedara", 4)])
def test_the_benchmarks_files_are_valid_comparisons(name, runs):
    assert len(trials(gather(ROOT / f"benchmarks/{name}.toml", {}))) == runs
