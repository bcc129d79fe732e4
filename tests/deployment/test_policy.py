"""What a site's policy lets run and lets leave, and what its log then says."""

import errno
import hashlib
import json
import shutil
import stat
import zipfile
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import pytest
from kit import ROOT, bits, play, raises
from sites import NAMES, SMALL, Guarded, Sites, hook_of

import fedpeel
from fedpeel import InputError, RunError
from fedpeel.client.failures import failure_of
from fedpeel.deployment.site import approval, outputs
from fedpeel.deployment.site.policy import OUTPUTS, Policy
from fedpeel.errors import RefusedError
from fedpeel.transport import flower
from fedpeel.transport.messages import DESCRIBE, REGISTER, STUDY, TRAIN, Message, Reply, TrainReply
from fedpeel.transport.timeout import ClientTimeout

pytestmark = pytest.mark.usefixtures("app")
METHOD = """
from os import system
from pathlib import Path

import fedpeel
import helper

Path("imported").open("a").write(__file__ + "\\n")


class Method(fedpeel.Strategy):
    leak: str = ""
    fail: bool = False

    def train(self, client):
        if self.fail and client.who.name == "north":
            raise ValueError("row of Jane Doe")
        return super().train(client) | ({self.leak: client.data.labels} if self.leak else {})
"""
DECLARING = """
import fedpeel


class Means(fedpeel.Strategy):
    uploads = "a few numbers"
    payload = fedpeel.Payload(keys=("means", "counts"))


class Words(fedpeel.Strategy):
    uploads = "the weights, and never each class's mean"
"""


@pytest.fixture
def guarded(images):
    return Guarded({name: images / name for name in NAMES})


@pytest.fixture
def method(app):
    """Put a user's method in the app, and return the hash of each of its files."""
    (app / "method.py").write_text(METHOD)
    (app / "helper.py").write_text("")
    return {at.name: hashlib.sha256(at.read_bytes()).hexdigest() for at in app.glob("*.py")}


def everywhere(sites, **policy):
    for name in NAMES:
        sites.allow(name, **policy)


def runs_at_north():
    return sorted(at.name for at in Path("north/state/runs").iterdir())


def imported_at_a_site():
    return [line for line in Path("imported").read_text().splitlines() if "/state/" in line]


def test_the_policy_that_a_site_is_given_is_the_default():
    file = ROOT / "fedpeel/deployment/federation/policy.toml"
    assert file.is_file()
    assert Policy.read(file) == Policy()


@pytest.mark.parametrize("strategy", ["{app}/method.py:Method", "method:Method"])
def test_a_file_runs_only_once_its_hash_and_those_of_its_imports_are_approved(
    strategy, guarded, method, app, images
):
    settings = {"strategy": strategy.format(app=app)}
    everywhere(guarded, files=[method["method.py"]])
    with pytest.raises(InputError) as refused:
        guarded.run_on("run", **settings)
    said = f"has not approved helper.py (SHA-256 {method['helper.py']})"
    assert f"east, north, west: The site {said}" in str(refused.value)
    assert all(said in entry.failure for entry in guarded.entries)
    assert not imported_at_a_site()
    assert not Path("run").exists()
    assert Path(f"north/state/code/refused/{method['helper.py']}.txt").is_file()

    everywhere(guarded, files=[f"{digest.upper()}  {name}" for name, digest in method.items()])
    run = guarded.run_on("run", **settings)
    assert bits(run) == bits(play("simulated", data=images, model="mlp", **SMALL))
    assert guarded.entries[-1].files == method
    assert imported_at_a_site()

    (app / "method.py").write_text(METHOD + "\n")
    with pytest.raises(InputError, match=r"has not approved method\.py"):
        guarded.run_on("edited", **settings)


def forged(sites, kind=TRAIN, table=(), setup=(), **header):
    """Return north's answer to its first request to train, altered as by a dishonest server."""
    request = next(
        down
        for down, _ in sites.exchanges
        if down.header.client == "north" and hook_of(down.header)
    )
    experiment = json.dumps(json.loads(request.header.setup.experiment) | dict(table))
    header["setup"] = request.header.setup.model_copy(
        update={"experiment": experiment, **dict(setup)}
    )
    request = replace(request, header=request.header.model_copy(update=header))
    (message,) = flower.requests(sites, kind, [(11, request)])
    return flower.read(sites.handle(message), Reply)


def test_a_server_that_hides_what_it_names_gets_no_further(guarded, method, app):
    guarded.run_on("run", rounds=1)
    assert forged(guarded).payload
    Path("planted.py").write_text("raise SystemExit")
    approved = {"files": list(method.values()), "references": ["torch.optim:*"]}
    for policy, table in [
        ({}, {"strategy": {"name": "<bundle>/method.py:Method"}}),
        ({}, {"strategy": {"name": "method:Method"}}),
        ({}, {"augment": ["os:system"]}),
        (approved, {"augment": [f"{Path('planted.py').resolve()}:x"]}),
        (approved, {"augment": ["<bundle>/../../../../../planted.py:x"]}),
        (approved, {"model": {"name": "<bundle>/method.py:system", "command": "touch ran"}}),
        (approved, {"model": {"name": "<bundle>/method.py:Path.touch"}}),
        (approved, {"augment": ["torch.optim:swa_utils.torch.load"]}),
    ]:
        guarded.allow("north", **{"min-count": 1} | policy)
        reply = forged(guarded, table=table)
        assert reply.header.failure.code == "site.unapproved-code", table
        assert not reply.payload
    assert not Path("ran").exists()
    for request in [
        {"kind": DESCRIBE},
        {"hook": "model_validate"},
        {"setup": {"agreement": None}},
        {"setup": {"inline": True}},
    ]:
        assert forged(guarded, **request).header.failure.code == "site.bad-request", request


def test_installed_code_is_approved_by_its_name(guarded):
    with pytest.raises(InputError, match=r"has not approved `torch\.optim:Adagrad`"):
        guarded.run_on("run", optimizer="torch.optim:Adagrad")
    everywhere(guarded, references="torch.optim:*")
    assert guarded.run_on("run", optimizer="torch.optim:Adagrad").summary["status"] == "finished"


def test_an_app_cannot_bring_another_fedpeel_or_client_app(guarded, app):
    (app / "fedpeel").mkdir()
    shutil.copy(ROOT / "fedpeel/client_app.py", app / "fedpeel")
    everywhere(guarded, files="*")
    guarded.run_on("run", rounds=1)
    (app / "fedpeel/client_app.py").write_text("raise SystemExit")
    digest = hashlib.sha256(b"raise SystemExit").hexdigest()
    with pytest.raises(InputError, match=rf"fedpeel/client_app\.py \(SHA-256 {digest}\) is not"):
        guarded.run_on("other")
    (app / "pyproject.toml").write_text('[tool.flwr.app.components]\nclientapp = "own:app"')
    with pytest.raises(InputError, match="own:app"):
        guarded.run_on("other")
    assert guarded.failure_codes() == {"site.bad-app"}


def test_a_site_refuses_a_server_that_knows_its_key_by_no_name(guarded):
    guarded.enrolled = {}
    with pytest.raises(InputError, match="east, north, west: "):
        guarded.run_on("run")
    assert guarded.failure_codes() == {"federation.key-without-name"}


def test_a_bundle_cannot_write_outside_its_folder():
    with zipfile.ZipFile(content := BytesIO(), "w") as bundle:
        bundle.writestr("../../policy.toml", "")
    with raises("site.bad-app", "../../policy.toml"):
        approval.Bundle(content.getvalue(), Policy(files=["*"]), Path("code"))


@pytest.mark.parametrize(
    ("policy", "strategy", "said"),
    [
        ({"strategies": ["fedavg", "fedbn"]}, "scaffold", "not allow strategy=scaffold"),
        ({"outputs": ["weights", "scores"]}, "fedproto", "strategy=fedproto sends class-means"),
        ({"outputs": ["class-means"]}, "fedkd", "strategy=fedkd sends weights"),
        ({"min_cuont": 3}, "fedavg", "policy cannot be read"),
    ],
)
def test_a_forbidden_method_is_refused_before_anything_leaves(policy, strategy, said, guarded):
    guarded.allow("north", **policy)
    with pytest.raises(InputError, match=rf"(?s)north: .*{said}.*sites=\[east,west\]"):
        guarded.run_on("run", strategy=strategy)
    assert [set(entry.sent) for entry in guarded.entries if entry.failure] == [
        {"failure", "header"}
    ]


def test_a_run_goes_without_a_site_that_forbids_it(guarded):
    guarded.allow("north", strategies=["fedbn"])
    run = guarded.run_on("run", rounds=1, sites=["east", "west"])
    assert set(run.clients.client) == {"east", "west"}


@pytest.mark.parametrize(("key", "output"), [("labels", "other-tensors"), ("means", "class-means")])
def test_an_output_that_no_method_declared_stays_too(key, output, guarded, method):
    everywhere(guarded, files="*")
    guarded.allow("north", files="*", outputs=["weights", "scores"])
    run = guarded.run_on("run", strategy="method:Method", **{"strategy.leak": key})
    status = run.clients.set_index("client").status
    assert all(f"refused: strategy=method:Method sends {output}" in at for at in status["north"])
    assert not any(up.payload for down, up in guarded.exchanges if down.header.client == "north")
    assert set(status["east"]) == {"ok"}


def test_scores_analysis_and_studies_are_left_out_and_the_weights_stay_the_same(guarded, images):
    guarded.allow("east", outputs=["weights", "scores", "analysis"])
    guarded.allow("west", outputs=["weights", "studies"])
    run = guarded.run_on("run", **{"analysis.studies": ["attribution", "tsne"]})
    assert bits(run)[0] == bits(play("simulated", data=images, model="mlp", **SMALL))[0]
    assert (set(run.layers.client), set(run.embeddings.client)) == ({"east", "north"}, {"north"})
    assert set(run.metrics.query("metric == 'accuracy'").client.dropna()) - {""} == {
        "east",
        "north",
    }
    notes = {"east sends no studies.", "west sends no scores.", "west sends no layer analysis."}
    assert notes <= set(run.summary["notes"])
    kinds = {name: set() for name in NAMES}
    for (down, _), entry in zip(guarded.exchanges, guarded.entries, strict=True):
        kinds[down.header.client] |= entry.sent.keys() - {"header", "description"}
    assert kinds == {
        "west": {"weights"},
        "east": {"weights", "scores", "analysis"},
        "north": {"weights", "scores", "analysis", "studies", "points"},
    }


def test_an_error_stays_in_the_sites_log_unless_errors_may_leave(guarded, method):
    everywhere(guarded, files="*")
    settings = {"strategy": "method:Method", "strategy.fail": True, "rounds": 1}
    guarded.run_on("run", **settings)
    assert "Jane" not in repr(guarded.exchanges)
    assert "row of Jane Doe" in Path("north/state/log.jsonl").read_text()
    guarded.allow("north", files="*", outputs=OUTPUTS)
    assert "Jane" in (guarded.run_on("open", **settings).path / "errors.log").read_text()


def test_a_declared_payload_is_refused_before_any_training_whatever_uploads_says(guarded, app):
    (app / "method.py").write_text(DECLARING)
    everywhere(guarded, files="*", outputs=["weights", "scores"])
    with pytest.raises(InputError, match="sends class-means"):
        guarded.run_on("means", strategy="method:Means")
    assert guarded.failure_codes() == {"site.forbidden"}
    assert {entry.kind for entry in guarded.entries} == {REGISTER}
    assert guarded.run_on("words", strategy="method:Words", rounds=1).summary["rounds"] == 1


@pytest.mark.parametrize(
    "error",
    [
        ValueError("row of Jane Doe"),
        InputError("The row of Jane Doe is odd."),
        InputError("The row of Jane Doe is odd.", code="data.damaged-file"),
        RunError("The row of Jane Doe is odd."),
        FloatingPointError("overflow in the row of Jane Doe"),
        SystemExit("Jane Doe"),
        RefusedError("It refuses.", at_site="The row of Jane Doe is odd."),
    ],
    ids=repr,
)
@pytest.mark.parametrize("field", ["failure", "unmeasured"])
def test_an_errors_text_stays_at_the_site_unless_it_is_known_to_be_safe(error, field):
    failure = failure_of(error)
    assert "Jane" in failure.message + failure.at_site
    header = TrainReply(**{field: failure})
    sent = outputs.without_errors(Message(header)).header
    assert "Jane" not in sent.model_dump_json()
    assert (getattr(sent, field).kind, getattr(sent, field).code) == (failure.kind, failure.code)


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (RefusedError("Error: it has too few samples."), "too few samples"),
        (ClientTimeout("it took over 5 s"), "5 s"),
        (MemoryError(), "memory"),
        (OSError(errno.ENOSPC, "No space left on device", "Jane.png"), "disk"),
        (RunError("Its data has changed.", code="run.data-changed"), "has changed"),
    ],
    ids=repr,
)
def test_a_safe_cause_reaches_the_server_without_its_traceback(error, told):
    sent = outputs.without_errors(Message(Reply(failure=failure_of(error)))).header.failure
    assert (told in sent.message, sent.traceback) == (True, "")


def test_the_log_has_the_size_of_all_that_left_and_shows_a_change(guarded, call):
    run = guarded.run_on("run", strategy="fedfa", **{"analysis.studies": ["tsne"]})
    means = 4 * guarded.exchanges[3][1].payload["means"].numel() + 8 * 4
    for (_, reply), entry in zip(guarded.exchanges, guarded.entries, strict=True):
        blobs = [fedpeel.trees.pack(tree) for tree in (reply.payload, reply.statistics) if tree]
        content = b"".join([reply.header.model_dump_json().encode(), *blobs])
        assert (sum(entry.sent.values()), entry.sha256) == (len(content), approval.digest(content))
        assert entry.sent.get("class-means", 0) == (means if entry.kind == TRAIN else 0)
        assert ("studies" in entry.sent) == (entry.kind == STUDY)
    uploaded = (entry.sent.get(at, 0) for entry in guarded.entries for at in OUTPUTS[:3])
    assert sum(uploaded) == run.summary["bytes_up"]

    status, said, _ = call("site", "log", "north")
    rows = [line.split() for line in said.split("\n\n")[1].splitlines()[1:]]
    assert [row[3:5] for row in rows][1:] == [
        ["1", "train"], ["2", "train"], ["2", "evaluate"], ["2", "study"], ["2", "export"],
    ]  # fmt: skip
    assert (status, {row[2] for row in rows}) == (0, {guarded.entries[-1].run})
    assert "6 messages" in said
    log = Path("north/state/log.jsonl")
    lines = log.read_text().splitlines(keepends=True)
    for changed in (
        lines[:2] + lines[3:],
        [lines[0], lines[1].replace("fedfa", "local"), *lines[2:]],
    ):
        log.write_text("".join(changed))
        status, _, errors = call("site", "log", "north")
        assert (status, "at or just before line 3" in errors) == (1, True)
    log.write_text("".join(lines)[:-9])  # as a power cut leaves it
    guarded.run_on("next", rounds=1)
    assert "next-" in call("site", "log", "north")[1]


@pytest.mark.parametrize("kind", [Sites, Guarded])
def test_withdrawn_data_is_neither_trained_on_nor_kept(kind, images, monkeypatch):
    shutil.copytree(images, "data")
    sites = kind({name: Path("data", name).resolve() for name in NAMES})
    monkeypatch.setenv("FEDPEEL_CACHE", str(Path("north/state/cache").resolve()))
    withdrawn = min(Path("data/north/1").iterdir())
    handle = sites.handle

    def withdrawing(message):
        if len(sites.exchanges) == 6:
            assert any(withdrawn.name in at.read_text() for at in Path("north").rglob("facts.json"))
            withdrawn.unlink()
        return handle(message)

    sites.handle = withdrawing
    run = sites.run_on("run", **SMALL)
    north = list(run.clients.query("client == 'north'").status)
    assert north == ["ok", "error: Its data has changed during the run."]
    name = f'"1/{withdrawn.name}"'
    assert not any(name in at.read_text() for at in Path("north").rglob("facts.json"))


def test_a_purge_leaves_nothing_of_a_run_but_the_log_and_the_run_goes_on(guarded, call):
    guarded.run_on("other", strategy="fedper", rounds=1)
    guarded.run_on("run", strategy="fedper")
    other, name = runs_at_north()
    assert "Did you mean" in call("site", "purge", "north", f"run={name[:-1]}")[2]
    assert call("site", "purge", "north", "run=..")[0] == 2
    assert call("site", "purge", "north", f"run={name}")[0] == 0
    left = {
        at.parts[2:4] for at in Path("north/state").rglob("*") if at.is_file() and at.stat().st_size
    }
    assert left == {
        ("runs", other),
        ("log.jsonl",),
        ("ledger.jsonl",),
        ("secret.key",),
        ("cache", "source"),
    }
    assert " purge" in call("site", "log", "north", f"run={name}")[1]
    run = guarded.go_on("run", rounds=3)
    assert "north is away: It has purged this run" in " ".join(run.summary["notes"])
    assert set(run.clients.query("round == 3 and status == 'ok'").client) == {"east", "west"}
    assert runs_at_north() == [other]
    with pytest.raises(RunError, match="2 of 3 clients"):
        guarded.go_on("run", rounds=4, **{"min-clients": 3})


def test_no_other_user_can_read_a_cache_a_scratch_file_or_a_sites_state(sites, images, monkeypatch):
    monkeypatch.setenv("FEDPEEL_CACHE", str(Path("cache").resolve()))
    Path("cache/data").mkdir(parents=True)
    Path("cache/data").chmod(0o755)  # as an earlier release made it
    sites.run_on("deployed", **SMALL)
    play("simulated", data=images, **SMALL)
    closed = ["cache/data", "simulated/checkpoint/scratch", *Path("state-north").iterdir()]
    assert {stat.S_IMODE(Path(at).stat().st_mode) for at in closed} == {0o700}
    Path("cache/data").chmod(0o770)  # for a group, on purpose
    play("again", data=images, **SMALL)
    assert stat.S_IMODE(Path("cache/data").stat().st_mode) == 0o770


def test_a_recoding_that_reads_like_a_reference_needs_no_approval():
    for name in NAMES:
        rows = [f"{row % 7},{row % 5},{['ill', 'sick', 'well'][row % 3]}" for row in range(60)]
        Path(f"{name}.csv").write_text("\n".join(["x,y,label", *rows]))
    guarded = Guarded({name: Path(f"{name}.csv").resolve() for name in NAMES})
    run = guarded.run_on("run", **{"data.size": None, "data.recode": ["sick:ill"]})
    assert set(run.partition["class"]) == {"ill", "well"}
