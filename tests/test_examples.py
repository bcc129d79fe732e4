"""The examples run outside the checkout, against the package as a wheel installs it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from kit import NO_FIGURES, ROOT, shell, words
from text_models import save_text_model

from fedpeel import Run

# In one process, since importing torch takes longer than most of them do.
EACH_IN_ITS_OWN_FOLDER = """
import os, runpy, sys
from pathlib import Path
import fedpeel
assert fedpeel.__file__.startswith(os.environ["SITE"]), fedpeel.__file__
for file in map(Path, sys.argv[1:]):
    os.mkdir(file.stem)
    os.chdir(file.stem)
    runpy.run_path(str(file), run_name="__main__")
    os.chdir("..")
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "install"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([*pip, *offline, ROOT, ROOT / "examples/plugin"], check=True)
    save_text_model("distilbert", model := tmp_path_factory.mktemp("model"))
    return {
        "MODEL": str(model),
        "SITE": str(site),
        "PYTHONPATH": f"{site}{os.pathsep}{os.environ['PYTHONPATH']}",
        "OMP_NUM_THREADS": "1",
    }


def test_each_example_runs_and_leaves_its_result(installed):
    folders = ("examples", "examples/data", "examples/tasks")
    files = [file for folder in folders for file in sorted((ROOT / folder).glob("*.py"))]
    result = shell(NO_FIGURES + EACH_IN_ITS_OWN_FOLDER, *files, command=("-c",), env=installed)
    assert result.returncode == 0, result.stderr
    assert len(files) >= 20
    for file in files:
        result_file = "merge.png" if file.stem == "two_models" else "runs/*/report.html"
        assert list(Path(file.stem).glob(result_file)), file


def test_an_installed_packages_strategy_runs_on_ray_by_its_name(installed):
    command = (f"{installed['SITE']}/bin/fedpeel",)
    settings = words(
        strategy={"name": "smooth", "smoothing": 0.2}, engine="ray", workers=1, rounds=1, out="run"
    )
    result = shell("run", *settings, command=command, env=installed)
    assert result.returncode == 0, result.stderr
    assert Run("run").settings["strategy"].items() >= {("name", "smooth"), ("smoothing", 0.2)}
    assert "\nsmooth " in shell("list", "strategies", command=command, env=installed).stdout


def test_a_new_app_passes_the_contract_suite(installed):
    assert shell("new", "app", env=installed).returncode == 0
    result = shell("-q", command=("-m", "pytest"), cwd="app", env=installed)
    assert result.returncode == 0, result.stdout
    again = shell("new", "app", env=installed)
    assert (again.returncode, "not an empty folder" in again.stderr) == (2, True)
