"""Enrolling and revoking, and what `submit` sends. The Compose test has the real SuperLink."""

import io
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from cryptography import x509
from flwr.proto.node_pb2 import NodeInfo
from flwr.proto.run_pb2 import Run
from kit import TOYS, bits, play, raises
from sites import OPERATOR, SMALL

from fedpeel.deployment import signing
from fedpeel.deployment.federation.folder import Federation
from fedpeel.deployment.federation.submission import Submission
from fedpeel.deployment.roster import Roster
from fedpeel.deployment.site.approval import Bundle
from fedpeel.deployment.site.policy import Policy
from fedpeel.server_app import _from_run_config


class Registry:
    """A stand-in for the SuperLink, in which too a key stays taken after it is unregistered."""

    def __init__(self):
        self.all, self.printed, self.ending = [], [], "completed"

    def start(self, app, config):
        return 7

    def output(self, number):
        return self.printed

    def runs(self, number):
        status = {"status": "finished", "sub_status": self.ending, "details": "The cause."}
        return [Run(run_id=number, status=status)]

    def nodes(self):
        return self.all

    def register(self, key, name):
        assert key not in [node.public_key for node in self.all]
        self.all.append(NodeInfo(public_key=key, name=name, status="registered"))

    def unregister(self, node):
        node.status = "unregistered"

    def admitted(self):
        return sorted(node.name for node in self.all if node.status != "unregistered")


@pytest.fixture
def registry(monkeypatch):
    registry = Registry()
    monkeypatch.setattr("fedpeel.deployment.federation.folder.SuperLink", lambda *_: registry)
    return registry


def test_enrolling_again_keeps_every_key_and_adds_a_host(call):
    def keys():
        return {file: file.read_bytes() for file in Path("keys").rglob("*.key")}

    assert call("enrol", "keys", "sites=[a,b]", "hosts=one.example")[0] == 0
    first = keys()
    assert {file.stat().st_mode & 0o077 for file in first} == {0}
    assert call("enrol", "keys", "sites=[a,c]", "hosts=192.0.2.1")[0] == 0
    assert first == keys()
    assert {file.parent.name for file in first} == {"authority", "server", "operator"}
    server, authority = (
        x509.load_pem_x509_certificate(Path("keys", name).read_bytes())
        for name in ("server/server.crt", "sites/c/ca.crt")
    )
    server.verify_directly_issued_by(authority)
    names = server.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {str(each.value) for each in names} >= {"one.example", "192.0.2.1"}
    assert call("enrol", "keys", "sites=../x")[0] == call("enrol", "keys", "hosts=a:1")[0] == 2


@pytest.mark.parametrize("deleted", ["ca.crt", "ca.*"])
def test_a_renewed_authority_certifies_the_server_for_every_site(deleted, call):
    call("enrol", "keys", "sites=a", "server=fl.example")
    old = Path("keys/sites/a/ca.crt").read_bytes()
    for file in Path("keys/authority").glob(deleted):
        file.unlink()
    assert call("enrol", "keys", "all=true")[0] == 0
    new = Path("keys/sites/a/ca.crt").read_bytes()
    server = x509.load_pem_x509_certificate(Path("keys/server/server.crt").read_bytes())
    server.verify_directly_issued_by(x509.load_pem_x509_certificate(new))
    names = server.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert new != old
    assert "fl.example" in names.get_values_for_type(x509.DNSName)


def test_a_new_authority_does_not_ask_the_server_that_has_yet_to_restart(call):
    call("enrol", "keys", "sites=a")
    shutil.rmtree("keys/authority")
    status, said, _ = call("enrol", "keys", "all=true", "superlink=127.0.0.1:1")
    assert (status, "The authority is new" in said) == (0, True)


def test_a_sites_folder_has_all_it_needs_and_the_servers_address_is_remembered(call):
    assert "needs the server's address" in call("enrol", "keys", "sites=a")[1]
    assert call("enrol", "keys", "server=https://fl.example")[0] == 2
    call("enrol", "keys", "server=fl.example")
    Path("keys/sites/a/policy.toml").write_text("min-count = 9")
    call("enrol", "keys", "sites=b", "all=true")
    for name in "ab":
        folder = Path("keys/sites", name)
        files = {"ca.crt", "policy.toml", "roster.toml", "site.toml"}
        assert {file.name for file in folder.iterdir()} == files
        settings = tomllib.loads((folder / "site.toml").read_text())
        assert settings == {"name": name, "server": "fl.example:8443"}
    assert Path("keys/sites/a/policy.toml").read_text() == "min-count = 9"


def sends_keys(call, name):
    """Make a site's keys on its own machine, and put the public ones where the operator does."""
    shutil.rmtree(name, ignore_errors=True)
    said = call("keys", name)[1]
    shutil.copytree(
        name, f"keys/sites/{name}", ignore=shutil.ignore_patterns("*.key"), dirs_exist_ok=True
    )
    return said.split()[-1]


def test_the_roster_has_whoever_has_sent_a_key_under_the_fingerprint_that_they_saw(call, registry):
    enrol = "enrol", "keys", "superlink=localhost:8443", "all=true"
    assert "sends you site.key.pub and identity.pub" in call(*enrol, "sites=[a,b]")[1]
    assert registry.admitted() == []
    own = sends_keys(call, "a")
    assert {file.stat().st_mode & 0o077 for file in Path("a").glob("*.key")} == {0}
    assert call("keys", "a")[1].split()[-1] == own
    bobs = call("keys", "bob", "operator=fl.example")[1].split()[-1]
    shutil.copy("bob/operator/identity.pub", "keys/operators/bob.pub")
    said = call(*enrol)[1]
    assert (f"{own}  site a" in said, f"{bobs}  operator bob" in said) == (True, True)
    assert registry.admitted() == ["a"]
    assert bobs in Path("keys/server/operators").read_text()
    Path("keys/operators/bob.pub").unlink()
    call("revoke", "keys", "sites=a")
    call(*enrol)
    roster = Roster.read(Path("keys/sites/b"))
    assert (list(roster.operators), roster.sites) == (["admin"], {})
    assert bobs not in Path("keys/server/operators").read_text()


def test_a_revoked_key_never_returns_and_a_name_has_one_key(call, registry):
    def enrol(*words):
        return call("enrol", "keys", "superlink=localhost:8000", *words)

    assert "[federation.no-superlink]" in call("revoke", "keys", "sites=a")[2]
    for name in ("a", "already"):
        sends_keys(call, name)
    assert enrol("sites=[a,already]")[0] == enrol("sites=[a,already]")[0] == 0
    assert "Did you mean `already`" in call("revoke", "keys", "sites=alredy")[2]
    assert call("revoke", "keys", "sites=already")[0] == enrol("all=true")[0] == 0
    assert registry.admitted() == ["a"]
    assert "[federation.key-revoked]" in enrol("sites=already")[2]
    registry.all[1].status = "offline"  # as a backup of the database has it
    enrol("all=true")
    assert registry.admitted() == ["a"]
    Path("keys/sites/already/revoked").unlink()
    assert "[federation.key-revoked]" in enrol("sites=already")[2]

    shutil.copytree("keys/sites/a", "keys/sites/twin")
    assert "is a's" in enrol("sites=twin")[2]
    sends_keys(call, "a")
    assert enrol("sites=a")[0] == 0
    (node,) = (node for node in registry.all if node.status != "unregistered")
    assert node.public_key == Federation(Path("keys")).public_key("a")


def test_a_key_that_was_registered_without_its_name_is_refused_until_it_is_enrolled_again(
    call, registry
):
    enrol = ("enrol", "keys", "superlink=localhost:8000", "sites=[north,south]")
    for name in ("north", "south"):
        sends_keys(call, name)
    call(*enrol)
    registry.all[1].name = ""  # as the first release registered it
    for command in (enrol, ("submit", "keys")):
        status, _, errors = call(*command)
        assert (status, errors.endswith("[federation.key-without-name]\n")) == (2, True)
        assert "key of south without" in errors
        assert "docker volume rm fedpeel_superlink" in errors
    registry.all.clear()
    assert call(*enrol)[0] == 0
    registry.register(b"a node's own key, under a SuperLink without authentication", "")
    assert call("submit", "keys")[0] == 0


@pytest.mark.parametrize("ending", ["completed", "failed"])
def test_submit_hides_the_lines_after_an_error_only_if_the_run_failed(ending, call, registry):
    call("enrol", "keys", "superlink=localhost:8000")
    registry.ending, registry.printed = ending, ["round 1\nerror: a sc", "anner is slow\nround 2\n"]
    status, said, errors = call("submit", "keys")
    if ending == "completed":
        assert (status, errors) == (0, "")
        assert said.endswith("round 1\nerror: a scanner is slow\nround 2\n")
    else:
        assert (status, errors) == (1, "error: The cause. [federation.run-failed]\n")
        assert said.endswith("round 1\n")


def test_an_unreachable_superlink_is_an_error_and_no_success(call):
    sends_keys(call, "already")
    status, _, errors = call("enrol", "keys", "sites=already", "superlink=127.0.0.1:1")
    assert (status, "No SuperLink answers at 127.0.0.1:1" in errors) == (1, True)
    assert call("submit", "keys", "rounds=1")[0] == call("status", "keys")[0] == 1


def as_the_server_reads(submission, monkeypatch, folder="apps/one"):
    zipfile.ZipFile(io.BytesIO(submission.bundle())).extractall(folder)
    monkeypatch.syspath_prepend(Path(folder).resolve())
    assert submission.config.keys() <= submission.declared.keys()
    experiment, resume = _from_run_config(submission.declared | submission.config)
    bundle = signing.signed(submission.bundle(), submission.settings, OPERATOR)
    _, signature = Bundle(bundle, Policy(), Path()).signed_by(
        Roster(operators={"a": OPERATOR.public})
    )
    signing.require_terms(signature, experiment.as_table())
    return experiment, resume


@pytest.mark.parametrize(
    "words",
    [
        ["rounds=3", "strategy=fedprox", "strategy.mu=0.5", "data.drop=[a b,c]"],
        ["""rounds=3 strategy='fedprox' set='strategy.mu=0.5 "data.drop=[a b,c]"'"""],
        ["my.toml", "rounds=3", "data.drop=[a b,c]"],
    ],
)
@pytest.mark.parametrize("is_app", [False, True])
def test_settings_are_given_as_to_run_or_as_to_flwr_run(words, is_app, monkeypatch, call):
    if is_app:
        call("new", "folder")
        Path("folder/experiment.toml").write_text("rounds = 5")
    Path("folder/.venv/pyvenv.cfg").parent.mkdir(parents=True)
    Path("folder/.venv/pyvenv.cfg").touch()
    Path("folder/.venv/secret.py").touch()
    Path("folder/my.toml").write_text('[strategy]\nname = "fedprox"\nmu = 0.5')
    monkeypatch.chdir("folder")
    submission = Submission.of(words, Path("runs"))
    assert not any("secret" in name for name in submission.files)
    experiment, _ = as_the_server_reads(submission, monkeypatch, "../apps/one")
    assert (experiment.rounds, experiment.strategy.mu) == (3, 0.5)
    assert experiment.data.drop == ("a b", "c")


@pytest.mark.parametrize(
    "words",
    [
        ["data.schema=study.toml", "dp.epsilon=2"],
        ["data.schema=../other/study.toml dp.epsilon=2"],
        ["set=data.schema=study.toml dp.epsilon=2.0", "rounds=1"],
        ["my.toml"],
        ["../other/my.toml"],
    ],
)
def test_the_server_finds_the_schema_and_the_budget_that_were_signed(words, monkeypatch):
    for folder in map(Path, ("app", "other")):
        folder.mkdir()
        (folder / "study.toml").write_text('label.column = "ill"\ncolumns."a, b".range = [0, 1]')
        (folder / "my.toml").write_text('data.schema = "study.toml"\ndp.epsilon = 2')
    monkeypatch.chdir("app")
    experiment, _ = as_the_server_reads(Submission.of(words, Path()), monkeypatch, "../apps/one")
    assert (list(experiment.data.study.columns), experiment.dp.epsilon) == (["a, b"], 2)


@pytest.mark.parametrize("dealing", [{}, {"partition": "dirichlet", "clients": 5}])
def test_a_simulated_runs_file_is_submitted_as_it_is(dealing, sites, images, monkeypatch):
    Path("elsewhere").mkdir()
    own = Path(shutil.copy(TOYS, "elsewhere")).resolve()
    settings = SMALL | {"data": images, "strategy": f"{own}:Census", "model": f"{own}:network"}
    simulated = play("simulated", **settings, seed=4, **dealing)
    shutil.rmtree("elsewhere")  # the run's own copy of its code is what goes
    submission = Submission.of(
        ["simulated/experiment.toml", f"out={Path('run').resolve()}"], Path()
    )
    experiment, _ = as_the_server_reads(submission, monkeypatch)
    deployed = sites._run(experiment, resume=False)
    assert (bits(deployed) == bits(simulated)) == (not dealing)

    again = Submission.of([f"resume={deployed.path}", "rounds=3"], Path())
    monkeypatch.setattr("sys.path", [at for at in sys.path if "/apps/" not in at])
    assert sites._run(*as_the_server_reads(again, monkeypatch, "apps/two")).summary["rounds"] == 3


@pytest.mark.parametrize(
    ("words", "code", "named"),
    [
        (["rounds=1", "rounds=2"], "settings.repeated-key", "rounds"),
        (["rounds=1", "--stream"], "settings.not-key-value", "--stream"),
        (["absent.toml"], "settings.no-such-file", "absent.toml"),
        (["app=absent"], "federation.bad-app", "absent"),
        (["sub/x.toml"], "code.no-such-file", "gone.py"),
    ],
)
def test_a_submission_that_cannot_be_made_says_why(words, code, named):
    Path("sub").mkdir()
    Path("sub/x.toml").write_text('strategy = "gone.py:Method"')
    with raises(code, named):
        Submission.of(words, Path())
