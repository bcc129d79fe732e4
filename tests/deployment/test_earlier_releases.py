"""What deployments of earlier releases have stored still opens. The fixture's make.py wrote it."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from cryptography import x509
from kit import ROOT, weights
from safetensors.torch import load_file
from sites import Guarded

import fedpeel
from fedpeel.deployment.federation import credentials
from fedpeel.deployment.federation.folder import Federation
from fedpeel.deployment.site.policy import Policy
from fedpeel.deployment.site.settings import Site

STORED = ROOT / "tests/fixtures/format-1/deployed"
NAMES = ("north", "south")


@pytest.fixture(params=["3759748", "5553aef"])
def release(request):
    """Copy one release's files into the current folder."""
    shutil.copytree(STORED / request.param, ".", dirs_exist_ok=True)
    return request.param


def own_run(site):
    (folder,) = Path(site, "state/runs").iterdir()
    return folder


def assert_close(tensors, expected):
    """Processors differ in their last bits."""
    expected = load_file(f"expected/{expected}.safetensors")
    torch.testing.assert_close(dict(tensors), expected, rtol=1e-4, atol=1e-5)


def test_a_sites_model_predicts_as_it_did(release, call):
    status, _, errors = call("predict", own_run("north"), "north/rows.csv", "out=now.csv")
    assert status == 0, errors
    now, then = pd.read_csv("now.csv"), pd.read_csv("expected/predictions.csv")
    pd.testing.assert_frame_equal(now[then.columns], then, atol=1e-4)


@pytest.mark.usefixtures("undrawn")
def test_the_servers_run_reports(release, call):
    assert call("report", "run")[0] == 0
    assert "south" in Path("run/report.html").read_text()


@pytest.mark.usefixtures("app")
def test_the_run_resumes_and_ends_where_the_releases_unbroken_run_ended(release, call):
    sites = Guarded({name: Path(name, "rows.csv").resolve() for name in NAMES})
    run = sites.go_on("run", rounds=4)
    assert list(run.clients.status) == ["ok"] * 8
    assert_close(weights(run), "server")
    for name in NAMES:
        assert_close(fedpeel.load(own_run(name)).network.state_dict(), name)
        status, said, _ = call("site", "log", name)  # 3759748 kept no log
        assert (status, said.count(" train ")) == (0, 4 if release == "5553aef" else 2)


@pytest.mark.parametrize("release", ["5553aef"], indirect=True)
def test_a_sites_settings_policy_and_log_are_read(release, call):
    north, south = (Site.read(Path(name), {}) for name in NAMES)
    assert (north.settings.name, north.settings.server) == ("north", "fl.example:8443")
    assert Path(north.settings.data.name) == Path("north/rows.csv").resolve()
    assert north.policy() == Policy()
    assert (south.policy().min_count, south.policy().strategies) == (5, ("fedper",))  # it says 2

    status, said, _ = call("site", "log", "north", f"run={own_run('north').name}")
    assert (status, said.count(" train "), "weights" in said) == (0, 2, True)
    north.log.write_text(north.log.read_text().replace("fedper", "fedavg", 1))
    status, _, errors = call("site", "log", "north")
    assert (status, errors.endswith("[site.log-changed]\n")) == (1, True)


@pytest.mark.usefixtures("app")
@pytest.mark.parametrize("release", ["5553aef"], indirect=True)
def test_a_site_refuses_until_it_has_pinned_a_roster_and_then_resumes(release, call):
    policies = {name: Path(name, "policy.toml").read_text() for name in NAMES}
    sites = Guarded({name: Path(name, "rows.csv").resolve() for name in NAMES})
    for name in NAMES:
        Path(name, "policy.toml").write_text(policies[name])
    with pytest.raises(fedpeel.RunError, match=r"has not pinned a roster.*fedpeel site check"):
        sites.go_on("run", rounds=4)
    for name in NAMES:
        (line,) = re.findall(r'roster = "\w+"', call("site", "check", name)[1])
        Path(name, "policy.toml").write_text(f"{line}\n{policies[name]}")
    assert_close(weights(sites.go_on("run", rounds=4)), "server")
    assert sites.go_on("run", rounds=5).summary["rounds"] == 5


def test_enrolling_again_keeps_the_sites_keys_and_the_servers_names(release, call):
    """The fixture has no private key, so its authority is renewed, as after a leak."""
    federation = Federation(Path("federation"))
    keys = {name: federation.public_key(name) for name in federation.sites()}
    assert tuple(keys) == NAMES
    shutil.rmtree("federation/authority")
    assert call("enrol", "federation", "all=true")[0] == 0
    server = x509.load_pem_x509_certificate((federation.server / "server.crt").read_bytes())
    hosts = server.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert "fl.example" in hosts.get_values_for_type(x509.DNSName)
    for name in NAMES:
        folder = federation.site(name)
        assert credentials.public_key(folder / "site.key.pub") == keys[name]
        site = Site.read(folder, {})
        assert (site.settings.name, site.policy()) == (name, Policy())
        trusted = x509.load_pem_x509_certificate(site.authority.read_bytes())
        server.verify_directly_issued_by(trusted)
