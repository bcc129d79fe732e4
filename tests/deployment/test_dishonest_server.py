"""Real sites with the default policy, against a real server that cheats."""

import json
import os
import shutil

import hospitals
import pytest
from compose import HAS_TOOLS, Stack
from kit import ROOT

from fedpeel import Run
from fedpeel.deployment.roster import Roster

pytestmark = pytest.mark.skipif(
    not HAS_TOOLS and not os.environ.get("CI"), reason="needs Docker Compose and nginx"
)
SITES = ("chalk", "ink", "photo")
PROJECT = """
[project]
name = "rogue"
version = "0.1.0"

[tool.flwr.app]
publisher = "local"
components = { serverapp = "rogue:app", clientapp = "fedpeel.client_app:app" }
config = { set = "" }
"""


@pytest.fixture
def stack(tmp_path):
    stack = Stack(tmp_path)
    federation = stack.project / "federation"
    for seed, name in enumerate(SITES):
        (federation / "data" / name).mkdir(parents=True)
        hospitals.planted(seed).to_csv(federation / "data" / name / "rows.csv", index=False)
        (federation / "sites" / name).mkdir(parents=True)
        (federation / "sites" / name / "site.toml").write_text('data.drop = ["surname"]')
    try:
        stack.up()
        for name in SITES:
            folder = federation / "sites" / name
            (folder / "policy.toml").write_text(f'roster = "{Roster.read(folder).fingerprint}"')
        yield stack
    finally:
        stack.down()


def test_every_trick_is_refused_and_the_server_stores_nothing_that_was_planted(stack):
    (app := stack.project / "rogue").mkdir()
    shutil.copy(ROOT / "tests/rogue.py", app)
    (app / "pyproject.toml").write_text(PROJECT)
    status, said = stack.run(
        "submit", "app=rogue", "clients=3", "rounds=2", "secure-aggregation=true"
    )
    runs = stack.project / "federation/runs"
    assert (runs / "refusals.json").exists(), said
    refusals = json.loads((runs / "refusals.json").read_text())
    for trick, text in {
        "no_masks": "than the operator has signed",
        "own_keys": "not those that the sites have signed",
        "only_itself": "too few clients are left",
        "honest": "already been in the sum of round 1",
        "same step": "answered this step",
        "same round": "already been in the sum of round 2",
    }.items():
        assert [text in each for each in refusals[trick]] == [True] * 3, refusals
    (run,) = map(Run, runs.glob("*-fedavg"))
    assert (status, run.summary["status"], set(run.layers.client)) == (0, "finished", {"all sites"})

    (stack.project / "plain").mkdir()
    status, said = stack.run("submit", "app=plain", "clients=3", "data.categorical=[surname]")
    assert (status, "the site drops" in said) == (1, True), said
    assert stack.run("submit", "app=plain", "clients=3", "rounds=1", "strategy=fedpac")[0] == 0
    places = [
        runs,
        stack.path("superlink", "/state"),
        stack.folder / "superlink",
        stack.folder / "proxy",
    ]
    files = [file for place in places for file in place.rglob("*") if file.is_file()]
    files += [stack.folder / f"{name}.log" for name in ("superlink", "proxy")]
    assert {"superlink.db", "replies.bin", "report.html"} <= {file.name for file in files}
    assert {str(at): found for at in files if (found := hospitals.found_in(at.read_bytes()))} == {}
    assert hospitals.found_in((stack.project / "federation/data/ink/rows.csv").read_bytes())
