"""Who may submit a study to a site, and what its log then says."""

import io
import json
import zipfile
from pathlib import Path

import hospitals
import pytest
from kit import raises
from sites import OPERATOR, Private

from fedpeel.deployment.identity import Identity
from fedpeel.deployment.roster import Roster
from fedpeel.deployment.signing import SIGNATURE
from fedpeel.transport.messages import REGISTER, TRAIN

pytestmark = pytest.mark.usefixtures("app")
RUN = {"data.size": None, "data.label": "ill", "rounds": 1}


@pytest.fixture
def sites():
    return Private(hospitals.files(names=["north"]))


def rezipped(bundle, **changes):
    with zipfile.ZipFile(io.BytesIO(bundle)) as old:
        files = {name: old.read(name) for name in old.namelist()} | changes
    with zipfile.ZipFile(content := io.BytesIO(), "w") as new:
        for name in filter(files.get, files):
            new.writestr(name, files[name])
    return content.getvalue()


@pytest.mark.parametrize(
    ("operator", "signed", "files", "code"),
    [
        (OPERATOR, {}, {SIGNATURE: None}, "site.unsigned"),
        (Identity(b"1" * 32), {}, {}, "site.unsigned"),
        (OPERATOR, {}, {"more.py": b"pass"}, "site.unsigned"),
        (OPERATOR, {"data.label": "sex"}, {}, "site.not-as-signed"),
        (OPERATOR, {"data.drop": ["sex"]}, {}, "site.not-as-signed"),
        (OPERATOR, {"data.group": "age"}, {}, "site.not-as-signed"),
        (OPERATOR, {"dp.epsilon": 1}, {}, "site.not-as-signed"),
        (OPERATOR, {"secure-aggregation": True}, {}, "site.not-as-signed"),
    ],
)
def test_a_site_runs_only_what_an_operator_of_its_roster_has_signed(
    operator, signed, files, code, sites
):
    def submit(flat):
        Private.submit(sites, flat | signed, operator)
        sites.bundle = rezipped(sites.bundle, **files)

    sites.submit = submit
    with raises("federation.site-did-not-register"):
        sites.run_on("run", **RUN)
    assert sites.failure_codes() == {code}
    assert [set(entry.sent) for entry in sites.entries] == [{"failure", "header"}]


def test_a_signature_serves_one_run(sites):
    sites.run_on("first", **RUN)
    sites.submit = lambda _: None
    with raises("round.too-few-answers", "signed this for another run"):
        sites.run_on("second", **RUN)


def test_a_roster_counts_only_while_it_is_the_pinned_one(sites):
    sites.allow("north", roster=Roster.read(Path("north")).fingerprint)
    file = Path("north/roster.toml")
    file.write_bytes(
        b"\xef\xbb\xbf# as Notepad saves it\r\n" + file.read_bytes().replace(b"\n", b"\r\n")
    )
    sites.run_on("first", **RUN)
    Roster(operators={"alice": OPERATOR.public, "eve": Identity(b"1" * 32).public}).write(
        file.parent
    )
    with raises("federation.site-did-not-register", "not the one that its policy pins"):
        sites.run_on("second", **RUN)


def test_the_log_says_who_submitted_which_study(sites, call):
    sites.run_on("run", strategy="fedprox", **RUN | {"data.drop": "pulse"})
    first = json.loads(Path("north/state/log.jsonl").read_text().splitlines()[0])
    assert (first["operator"], first["label"], first["columns"]) == ("alice", "ill", ["age", "sex"])
    assert first["settings"]["strategy.mu"] > 0
    said = call("site", "log", "north")[1]
    for text in ("submitted by alice", "label: ill", "columns: age, sex", "strategy=fedprox"):
        assert text in said


def test_a_submission_gets_one_description_and_later_changes_are_in_the_log(sites, call):
    def edited(old, new):
        def change(header):
            texts = {
                key: getattr(header.setup, key).replace(old, new)
                for key in ("experiment", "planned")
            }
            return {"setup": header.setup.model_copy(update=texts)}

        return change

    sites.run_on("run", **RUN)
    assert sites.repeat(REGISTER, lambda _: {}).header.registration
    refused = sites.repeat(REGISTER, edited('"seed": 0', '"seed": 1')).header.failure
    assert "described other samples" in refused.message
    assert sites.repeat(TRAIN, edited('"momentum": 0.5', '"momentum": 0.25')).payload
    assert "momentum=0.25" in call("site", "log", "north")[1]
