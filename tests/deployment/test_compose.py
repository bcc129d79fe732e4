"""The Compose file's own commands, as real processes."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from compose import HAS_TOOLS, Stack, configuration
from filelock import FileLock
from kit import ROOT, TOYS, Losing, bits, personal_model, play, same_tensors

import fedpeel
from fedpeel import Run

pytestmark = pytest.mark.skipif(
    not HAS_TOOLS and not os.environ.get("CI"), reason="needs Docker Compose and nginx"
)
SITES = ("chalk", "ink", "photo")


def test_the_files_are_valid_and_expose_nothing_but_the_proxy():
    services = configuration(ROOT, "docker-compose.yml", "deploy/gpu.yml")["services"]
    assert [name for name in services if "ports" in services[name]] == ["proxy"]
    assert [name for name in services if "user" in services[name]] == ["prepare"]
    tools = [service for service in services.values() if "profiles" in service]
    assert [service.get("depends_on") for service in tools] == [None] * 4
    for name in SITES:
        site = services[name]
        assert all(Path(volume["source"]).name == name for volume in site["volumes"])
        assert [at["target"] for at in site["volumes"] if not at.get("read_only")] == ["/state"]
        assert site["deploy"]["resources"]["reservations"]["devices"]
    assert services["superlink"]["network_mode"] == "service:proxy"
    assert "--host=127.0.0.1" in services["superlink"]["command"]
    files = "deploy/site.yml", "deploy/site-gpu.yml"
    variables = {"SITE": "n", "SERVER": "s", "DATA": "/d", "KEYS": "/k"}
    alone = configuration(ROOT, *files, **variables)["services"]["site"]
    assert [at["target"] for at in alone["volumes"] if not at.get("read_only")] == ["/state"]
    assert alone["environment"]["FEDPEEL_SITE_NAME"] == "n"
    assert alone["environment"]["FEDPEEL_SITE_SERVER"] == "s"
    for service in (alone, services["prepare"]):
        assert service["build"]["args"]["TORCH_INDEX"] == ""


@pytest.fixture
def stack(tmp_path):
    stack = Stack(tmp_path)
    try:
        stack.up()
        yield stack
    finally:
        stack.down()


def test_a_federation_from_its_first_refusal_to_its_last_log_line(stack, tmp_path):
    """One test, since each step needs the processes and the run that the one before has left."""
    shutil.copy(TOYS, stack.project)
    (stack.project / "plain").mkdir()
    shutil.copy(TOYS, stack.project / "plain")
    unapproved_code_a_forbidden_output_and_a_false_name_are_refused(stack)
    run = three_sites_end_as_the_simulation_does_though_one_is_killed(stack, tmp_path)
    a_secure_round_survives_a_site_that_dies_with_its_masks_in_the_sum(stack, tmp_path)
    one_site_is_shut_out_and_a_new_one_joins(stack, run)
    the_log_has_every_message_that_a_supernode_sent(stack)


def allow(stack, site, text):
    (stack.project / "federation/sites" / site / "policy.toml").write_text(f'roster = "*"\n{text}')


def main_of(*words):
    return subprocess.run([sys.executable, "-m", "fedpeel", *words]).returncode


def at_site(stack, name, *words):
    return stack.run(name, "fedpeel", "site", *words)


def unapproved_code_a_forbidden_output_and_a_false_name_are_refused(stack):
    federation = stack.project / "federation"
    assert main_of("keys", federation / "sites/north") == 0
    status, said = stack.run("enrol", "sites=north", f"server={stack.path('north', 'proxy:8443')}")
    assert (status, "north is registered" in said) == (0, True), said
    shutil.copytree(federation / "data/chalk", federation / "data/north", dirs_exist_ok=True)
    stack.services["north"]["environment"]["FEDPEEL_SITE_NAME"] = "ink"
    stack.up("north")
    default = (federation / "sites/north/policy.toml").read_text()
    allow(stack, "photo", default)
    allow(stack, "chalk", 'files = "*"\noutputs = ["scores"]')
    digest = hashlib.sha256(TOYS.read_bytes()).hexdigest()
    approving = default.replace("files = []", f'files = ["{digest}"]')
    approving = approving.replace("min-count = 5", "min-count = 1\npublic-data = true")
    allow(stack, "north", approving)

    status, said = stack.run("submit", "app=plain", "clients=4", "strategy=toys.py:Faulty")
    refusal = f"The site has not approved toys.py (SHA-256 {digest})"
    assert status == 1, said
    assert f"photo: {refusal}" in said
    assert "chalk: strategy=toys.py:Faulty sends weights, which the site's policy does not" in said
    assert "north: It calls itself ink, but its key is north's" in said
    assert "Traceback" not in said
    assert refusal in at_site(stack, "photo", "log")[1]
    assert not list(stack.path("photo", "/state").rglob("*.py"))
    assert not any((federation / "runs").iterdir())
    stack.stop("north")
    for name in SITES:
        allow(stack, name, approving)


def three_sites_end_as_the_simulation_does_though_one_is_killed(stack, tmp_path):
    hung = tmp_path / "hung"
    settings = {"rounds": 2, "epochs": 1, "batch-size": 32, "threads": 1, "min-clients": 3}
    settings |= {"strategy.private": "norm", "evaluate.every": 2, "analysis.every": 2}
    fault = {"strategy.fault": "hang", "strategy.clients": "ink", "strategy.once": hung}
    words = " ".join(f"{key}={value}" for key, value in (settings | fault).items())
    first = stack.start(
        "submit", f"clients=3 strategy='toys.py:Faulty' set='{words} analysis.studies=[]'"
    )
    while not hung.exists():
        assert first.poll() is None, first.stdout.read()
        time.sleep(0.2)
    stack.kill("ink")
    neither_code_nor_a_stranger_gets_through(stack)

    said = first.communicate(timeout=600)[0]
    (folder,) = (stack.project / "federation/runs").iterdir()
    assert (Run(folder).summary["status"], Run(folder).summary["rounds"]) == ("failed", 1), said
    assert (first.returncode, "2 of 3 clients" in said) == (1, True), said
    status, said = stack.run("submit", "app=plain", f"resume={folder.name}")
    deployed = Run(folder)
    assert (status, deployed.summary["status"]) == (0, "finished"), said
    assert (folder / "report.html").exists()

    pooled = {"model": "small-convnet", "lr": 0.01, "data": tmp_path / "pooled"}
    for name in SITES:
        shutil.copytree(stack.project / "federation/data" / name, pooled["data"] / name)
    simulated = play("simulated", strategy="scaffold", **settings | pooled)
    assert bits(deployed) == bits(simulated)
    assert (folder / "layers.csv").read_bytes() == (simulated.path / "layers.csv").read_bytes()
    assert not any((folder / "checkpoint/clients").iterdir())
    (own,) = stack.path("ink", "/state/runs").iterdir()
    assert same_tensors(fedpeel.load(own).network.state_dict(), personal_model(simulated, "ink"))
    return folder


def neither_code_nor_a_stranger_gets_through(stack):
    """Each attempt is made from the sites' network."""
    unregistered = ["fedpeel", "enrol", "/federation"]
    assert main_of("keys", stack.project / "federation/sites/stranger") == 0
    assert stack.run("enrol", "sites=stranger", entrypoint=unregistered)[0] == 0
    keys = shutil.copytree(
        stack.project / "federation/sites/stranger", stack.path("photo", "/state/other")
    )
    status, said = at_site(stack, "photo", "start", "/state/other", "port=9090", "state=/tmp/s")
    assert (status, "305" in said) == (1, True), said
    address = stack.path("photo", "proxy:8443")
    (keys / "config.toml").write_text(
        f"[superlink.x]\naddress='{address}'\nroot-certificates='{keys}/ca.crt'"
    )
    shutil.copytree(ROOT / "examples/flower-app", keys / "app")
    flwr = ["env", "FLWR_HOME=/state/other", "flwr", "run", "/state/other/app"]
    status, said = stack.run("photo", "x", entrypoint=flwr)
    assert (status, "401" in said or "uthentica" in said) == (1, True), said
    assert stack.run("photo", "fedpeel", "keys", "/state/other", "operator=proxy:8443")[0] == 0
    shutil.copy(keys / "ca.crt", keys / "operator")
    status, said = stack.run("photo", "fedpeel", "status", "/state/other")
    assert (status, "does not know this operator" in said) == (1, True), said
    curl = ["curl", "-sS", "--path-as-is", "--cacert", "/keys/ca.crt", "-XPOST"]
    around = "https://proxy:8443/v1/fleet/../control/"
    assert "401" in stack.run("photo", around, entrypoint=curl)[1]
    acquire = ["-HContent-Type: application/protobuf", "-w%{http_code}"]
    acquire += ["http://127.0.0.1:9094/v1/runtime/acquire-task"]
    assert stack.run("photo", *acquire, entrypoint=curl)[1].endswith("401")
    if stack.isolated:
        for name in ("photo", "status"):
            assert stack.run(name, "https://proxy:8000/health", entrypoint=["curl", "-sSk"])[0] == 7


def a_secure_round_survives_a_site_that_dies_with_its_masks_in_the_sum(stack, tmp_path):
    del stack.services["north"]["environment"]["FEDPEEL_SITE_NAME"]
    stack.up("north")
    settings = {"rounds": 1, "epochs": 1, "threads": 1, "model": "mlp", "analysis.every": 0}
    settings |= {"batch-size": 32, "lr": 0.01, "secure-aggregation": "true"}
    words = [f"{key}={value}" for key, value in settings.items()]
    submitted = stack.start("submit", "app=plain", "clients=4", *words)

    def wait_for(text, read):
        while text not in read():
            assert submitted.poll() is None, submitted.stdout.read()
            time.sleep(0.02)

    wait_for('"train.share"', stack.path("chalk", "/state/log.jsonl").read_text)
    with FileLock(
        stack.path("chalk", "/state/.lock")
    ):  # the site answers nothing without this lock
        wait_for("Receiving: train.mask", lambda: stack.log("chalk"))
        stack.kill("chalk", restart=False)
    assert stack.run("revoke", "sites=chalk")[0] == 0  # or Flower would wait a minute for it
    said = submitted.communicate(timeout=600)[0]
    assert (submitted.returncode, "mask: chalk is left out" in said) == (0, True), said

    pooled = tmp_path / "pooled"
    shutil.copytree(pooled / "chalk", pooled / "north")
    simulated = play("secure", Losing(mask=["chalk"]), data=pooled, **settings)
    (folder,) = (stack.project / "federation/runs").glob("*-fedavg")
    assert bits(Run(folder))[0] == bits(simulated)[0]


def one_site_is_shut_out_and_a_new_one_joins(stack, folder):
    status, said = at_site(stack, "chalk", "check")
    assert re.findall(r"^(\w+) +FAILED +The server does not know this key", said, re.M) == ["key"]
    assert (status, len(re.findall(r"^\w+ +ok ", said, re.M))) == (1, 10), said
    more = "rounds=3", "sites=[ink,north,photo]"
    status, said = stack.run("submit", "app=plain", f"resume={folder}", *more)
    assert (status, "north joins the run" in said) == (0, True), said
    last = Run(folder).clients.query("round == 3")
    assert dict(zip(last.client, last.status, strict=True)) == dict.fromkeys(
        ["ink", "photo", "north"], "ok"
    )
    said = stack.run("status")[1]
    found = re.findall(r"^([a-z]+) +(\D+?) *(?:\d|$)", said.split("\n\n")[0], re.M)[1:]
    online = dict.fromkeys(["ink", "north", "photo"], "online")
    assert dict(found) == online | {"chalk": "revoked", "stranger": "not registered"}, said
    assert re.findall(r"^\d+ +\S+ \S+ +(\w+)", said, re.M) == ["failed"] * 2 + ["finished"] * 3
    assert re.search(rf"{folder.name} +3 of 3 +ink, north, photo", said)


def the_log_has_every_message_that_a_supernode_sent(stack):
    """The site's log is compared with Flower's own output."""
    for name in ("chalk", "photo", "north"):
        lines = stack.path(name, "/state/log.jsonl").read_text().splitlines()
        entries = [entry for entry in map(json.loads, lines) if entry["message"]]
        flowers = stack.log(name, most=10**7)
        received = re.findall(r"Receiving: (\S+) message \(ID: (\w+)\)", flowers)
        answered = received[:-1] if name == "chalk" else received
        assert [(entry["kind"], entry["message"]) for entry in entries] == answered
        assert len(entries) == flowers.count("Sending: ") >= 5
        assert all(entry["sent"] and entry["fedpeel"] and entry["files"] for entry in entries)
        assert stack.path(name, "/state").stat().st_mode & 0o077 == 0
    runs = map(Run, (stack.project / "federation/runs").iterdir())
    kinds = ("weights", "other-tensors", "masked weights", "keys")
    sent = sum(entry["sent"].get(at, 0) for entry in entries for at in kinds)
    assert sent == sum(run.clients.query("client == 'north'").bytes_up.sum() for run in runs) > 0


def test_a_sites_folders_are_never_made_empty():
    site = configuration(ROOT, "deploy/site.yml", DATA="./images", KEYS="/k")["services"]["site"]
    binds = [volume for volume in site["volumes"] if volume["type"] == "bind"]
    written = (ROOT / "deploy/site.yml").read_text()
    assert [each.get("bind", {}).get("create_host_path", False) for each in binds] == [False] * 2
    assert written.count("create_host_path: false") == 2  # Compose may leave out a default


def test_the_image_installs_every_extra_that_a_site_can_need():
    recipe = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    (script,) = re.findall(r'RUN python -c "(.*)" > /requirements.txt', recipe)
    script = script.replace("/pyproject.toml", str(ROOT / "pyproject.toml"))
    names = re.findall(
        r"^[\w-]+", subprocess.check_output([sys.executable, "-c", script], text=True), re.M
    )
    assert {"peft", "nibabel", "pydicom", "onnxruntime", "flwr"} <= set(names)
