"""The Compose file's own commands, as real processes."""

import os
import shutil
import time
from pathlib import Path

import pytest
from compose import Stack, compose_command, configuration
from kit import ROOT, TOYS, bits, personal_model, play, same_tensors

import fedpeel
from fedpeel import Run

TOOLS = compose_command() and shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = pytest.mark.skipif(
    not TOOLS and not os.environ.get("CI"), reason="needs Docker Compose and nginx"
)
SITES = ("chalk", "ink", "photo")


def test_the_files_are_valid_and_expose_nothing_but_the_proxy():
    services = configuration(ROOT, "docker-compose.yml", "deploy/gpu.yml")["services"]
    published = {
        (name, port.get("host_ip")) for name in services for port in services[name].get("ports", ())
    }
    assert published == {("superlink", "127.0.0.1"), ("proxy", None)}
    assert [name for name in services if "user" in services[name]] == ["prepare"]
    alone = configuration(
        ROOT, "deploy/site.yml", SITE="photo", SERVER="proxy", DATA="/d", KEYS="/k"
    )
    for name in SITES:
        site = services[name]
        assert all(Path(volume["source"]).name == name for volume in site["volumes"])
        assert [at["target"] for at in site["volumes"] if not at.get("read_only")] == ["/state"]
        assert site["deploy"]["resources"]["reservations"]["devices"]
        assert not site["networks"].keys() & services["superlink"]["networks"].keys()
    *flags, config = alone["services"]["site"]["command"]
    assert (flags, config) == (site["entrypoint"], f"{site['command'][0]} analysis=true")


@pytest.fixture
def stack(tmp_path):
    stack = Stack(tmp_path)
    try:
        stack.up()
        yield stack
    finally:
        stack.down()


def test_three_sites_end_as_the_simulation_does_though_one_is_killed(stack, tmp_path):
    shutil.copy(TOYS, stack.project)
    hung = tmp_path / "hung"
    settings = {"rounds": 2, "epochs": 1, "batch-size": 32, "threads": 1, "min-clients": 3}
    settings |= {"strategy.private": "norm", "evaluate.every": 2, "analysis.every": 2}
    fault = {"strategy.fault": "hang", "strategy.clients": "ink", "strategy.once": hung}
    words = " ".join(f"{key}={value}" for key, value in (settings | fault).items())
    for name in SITES:
        stack.await_health(name)
    first = stack.start(
        "submit", f"clients=3 strategy='toys.py:Faulty' set='{words} analysis.studies=[]'"
    )
    while not hung.exists():
        assert first.poll() is None, first.stdout.read()
        time.sleep(0.2)
    stack.kill("ink")

    # Meanwhile, from where the sites are: neither code nor a stranger gets through.
    assert (
        stack.run("enrol", "sites=stranger", entrypoint=["fedpeel", "enrol", "/federation"])[0] == 0
    )
    keys = shutil.copytree(
        stack.project / "federation/sites/stranger", stack.path("photo", "/state/other")
    )
    stranger = [
        word.replace("/keys", "/state/other") for word in stack.services["photo"]["entrypoint"]
    ]
    status, said = stack.run("photo", "--port=9095", entrypoint=stranger, timeout=120)
    assert (status != 0, "305" in said) == (True, True), said
    address = stack.path("photo", "proxy:8443")
    (keys / "config.toml").write_text(
        f"[superlink.x]\naddress='{address}'\nroot-certificates='{keys}/ca.crt'"
    )
    shutil.copytree(ROOT / "examples/flower-app", keys / "app")
    flwr = ["env", "FLWR_HOME=/state/other", "flwr", "run", "/state/other/app"]
    status, said = stack.run("photo", "x", entrypoint=flwr)
    assert (status, "403" in said) == (1, True), said
    curl = ["curl", "-sS", "--path-as-is", "--cacert", "/keys/ca.crt", "-XPOST"]
    assert (
        "403" in stack.run("photo", "https://proxy:8443/v1/fleet/../control/", entrypoint=curl)[1]
    )
    if stack.isolated:
        assert stack.run("photo", "https://superlink:8000/health", entrypoint=curl)[0] == 7

    said = first.communicate(timeout=600)[0]
    (folder,) = (stack.project / "federation/runs").iterdir()
    assert (Run(folder).summary["status"], Run(folder).summary["rounds"]) == ("failed", 1), said
    assert "2 of 3 clients" in said
    said = stack.run("submit", f"resume='{folder}'")[1]
    deployed = Run(folder)
    assert deployed.summary["status"] == "finished", said
    assert (folder / "report.html").exists()

    pooled = {"data": stack.project / "federation/data", "model": "small-convnet", "lr": 0.01}
    simulated = play("simulated", strategy="scaffold", **settings | pooled)
    assert bits(deployed) == bits(simulated)
    assert (folder / "layers.csv").read_bytes() == (simulated.path / "layers.csv").read_bytes()
    assert not any((folder / "checkpoint/clients").iterdir())
    (own,) = stack.path("ink", "/state/runs").iterdir()
    assert same_tensors(fedpeel.load(own).network.state_dict(), personal_model(simulated, "ink"))
