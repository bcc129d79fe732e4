"""A site's folder, its checks, and an executor whose fork dies."""

import os
import re
import ssl
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest

from fedpeel.deployment.site import executor
from fedpeel.deployment.site.settings import Site
from fedpeel.transport import flower
from fedpeel.transport.messages import TRAIN, Message, Reply, Request, Setup


@pytest.fixture
def site(call, images):
    call("enrol", "keys", "sites=north", "server=127.0.0.1:1")
    call("keys", "keys/sites/north")
    with Path("keys/sites/north/site.toml").open("a") as file:
        file.write(f"data = '{images / 'north'}'")
    return Path("keys/sites/north")


@pytest.fixture
def server(site):
    """A server with the federation's certificate, and no SuperLink behind it."""

    class Handler(BaseHTTPRequestHandler):
        behind = 0

        def do_GET(self):
            self.send_response_only(502 if self.command == "POST" else 200)
            self.send_header("Date", formatdate(time.time() - self.behind, usegmt=True))
            self.end_headers()

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.do_GET()

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("keys/server/server.crt", "keys/server/server.key")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def findings(call, *words):
    status, said, _ = call("site", "check", *words)
    checks = re.split(r"\n(?! )", said.strip())
    found = {check.split()[0]: check.split(maxsplit=2)[1:] for check in checks}
    assert status == any(outcome == "FAILED" for outcome, _ in found.values())
    return {name: " ".join(rest) for name, rest in found.items()}


def test_each_check_names_its_cause(site, server, call):
    found = findings(call, site)
    assert found["data"].startswith("ok 45 train, 15 test.")
    assert "classes: 1, 2, 3, 4" in found["sent"]
    assert found["roster"].startswith("FAILED The policy does not pin this roster")
    assert found["connection"].startswith("FAILED 127.0.0.1:1 does not answer")
    assert found["clock"] == "skipped It needs the connection."
    assert "there is no file or folder" in findings(call, site, "data=absent")["data"]

    there = f"server=127.0.0.1:{server.server_port}"
    found = findings(call, site, there)
    assert found["certificate"] == "ok It is valid for 824 more days."
    assert found["clock"].startswith("ok")
    assert found["key"] == "FAILED The server answers 502. Is its SuperLink up?"
    (site / "site.key").chmod(0o644)
    assert "Other users can read" in findings(call, site, there)["key"]
    server.RequestHandlerClass.behind = 60
    assert "s ahead of the server's, so Flower refuses" in findings(call, site, there)["clock"]
    call("enrol", "other")
    (site / "ca.crt").write_bytes(Path("other/authority/ca.crt").read_bytes())
    assert "certificate is not accepted" in findings(call, site, there)["certificate"]
    (site / "policy.toml").write_text('files = ["abc"]')
    assert "`abc` is not a SHA-256" in findings(call, site)["policy"]


def test_words_overrule_the_environment_and_that_the_file(site, monkeypatch, images):
    monkeypatch.setenv("FEDPEEL_SITE_NAME", "south")
    monkeypatch.setenv("FEDPEEL_SITE_SERVER", "")
    monkeypatch.setenv("FEDPEEL_SITE_ANALYSIS", "false")
    read = Site.read(site, {"data.folders": "class/group"})
    assert (read.settings.name, read.settings.server) == ("south", "127.0.0.1:1")
    assert read.node_config(read.policy())["data"] == {
        "name": str(images / "north"),
        "folders": "class/group",
    }
    assert not {"analysis", "studies"} & set(read.policy().outputs)
    assert read.state == site.resolve() / "state"
    assert Site.read(site, {"name": "east", "state": "s"}).state == Path("s").resolve()


def test_a_name_is_the_same_however_its_accents_are_encoded(call):
    assert call("enrol", "keys", "sites=zu\u0308rich")[0] == 0
    folder = Path("keys/sites/z\xfcrich")
    (folder / "site.toml").write_text("name = 'zu\u0308rich'", "utf-8")
    assert Site.read(folder, {}).settings.name == "z\xfcrich"


def test_what_a_site_lacks_stops_its_start(site, call):
    (site / "site.toml").write_text("name = 'north'")
    for folder, said in [(".", "is not a site's folder"), (site, "The site has no `data`")]:
        status, _, errors = call("site", "start", folder)
        assert (status, said in errors) == (2, True)
    assert "has never started" in call("site", "log", site)[2]


def test_a_fork_that_dies_is_answered_for_and_logged(site, monkeypatch):
    monkeypatch.setattr(executor.guard, "answer", lambda *_: os._exit(9))
    (message,) = flower.requests(None, TRAIN, [(1, Message(Request(setup=Setup(experiment=""))))])
    reply, entry = executor._in_a_fork(Site.read(site, {}), message, b"", Mock())
    failure = "crashed: its process ended with status 9"
    assert str(flower.read(reply, Reply).header.failure) == entry.failure == failure
    assert sum(entry.sent.values()) == len(flower.bytes_of(reply))
