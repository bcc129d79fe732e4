"""fedpeel in users' environments: without Ray, and beside a virtual environment."""

import shutil
import sys
from pathlib import Path

import pytest
from flwr.cli.build import build_fab_from_disk
from kit import NO_FIGURES, ROOT, shell, words

import fedpeel

WITHOUT_RAY = f"{NO_FIGURES}sys.modules['ray'] = None\nfrom fedpeel.cli import main; main()"


def test_without_ray_the_default_is_inline_and_says_so():
    default = [word for word in words(rounds=1) if word != "engine=inline"]
    result = shell("run", *default, "out=run", command=("-c", WITHOUT_RAY))
    assert (result.returncode, "Ray is not installed" in result.stdout) == (0, True), result.stderr
    assert fedpeel.Run("run").settings["engine"] == "inline"


def test_without_ray_asking_for_it_says_what_to_install(call, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    status, _, errors = call("run", *words(engine="ray"))
    assert (status, "pip install ray" in errors) == (2, True)


@pytest.mark.parametrize("own", [False, True], ids=["clone", "new"])
def test_an_environment_in_the_apps_folder_stays_out_of_its_bundle(own, call):
    if own:
        assert call("new", "app")[0] == 0
    else:
        Path("app").mkdir()
        shutil.copytree(ROOT / "fedpeel", "app/fedpeel", ignore=shutil.ignore_patterns("*.pyc"))
        for name in ("pyproject.toml", ".gitignore", "LICENSE"):
            shutil.copy(ROOT / name, "app")
    before = build_fab_from_disk(Path("app"))
    for name in ("venv", "env", "my-environment"):
        deep = Path("app", name, "lib/python3.12/site-packages", *"abcdefghij")
        deep.mkdir(parents=True)
        (deep / "module.py").touch()
    assert build_fab_from_disk(Path("app")) == before
