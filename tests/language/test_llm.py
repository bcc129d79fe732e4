"""A writer behind an OpenAI-compatible address, against a stub that each test starts."""

import json
import sys
import threading
import time
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from kit import play, raises

from fedpeel import InputError
from fedpeel.integrations import llm
from fedpeel.strategies.language import PhraseSource

KEY = "sk-not-a-real-key"
PHRASES = ["red", "round", "tall", "furry"]


def answer(content):
    return json.dumps({"choices": [{"message": {"content": content}}]})


class Stub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.status = 200
        self.body = answer(", ".join(PHRASES))
        self.retry_after = []
        """The seconds that each of the first requests is told to wait."""
        self.silent = False
        self.closing = threading.Event()
        self.seen = []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        stub = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        stub.seen.append((self.path, self.headers, request["model"]))
        if stub.silent:
            stub.closing.wait()
            return
        if stub.retry_after:
            self.send_response(429)
            self.send_header("Retry-After", stub.retry_after.pop(0))
        else:
            self.send_response(stub.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Location", f"{stub.url}/elsewhere")
        self.end_headers()
        self.wfile.write(stub.body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPEEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(llm.KEY, KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    stub = Stub()
    threading.Thread(target=stub.serve_forever, args=[0.01], daemon=True).start()
    yield stub
    stub.closing.set()
    stub.shutdown()
    stub.server_close()


@pytest.fixture
def no_retries(monkeypatch):
    monkeypatch.setattr(llm, "_RETRIES", 0)


def describe_a_cat(server, **settings):
    phrases, _ = PhraseSource(writer="some-model", url=server.url, **settings).of(["cat"])
    return phrases["cat"]


def test_a_server_writes_phrases_and_its_key_reaches_no_file(server, tmp_path):
    server.body = answer(f"red\nround\nkey {KEY}\ntall\nfurry")
    phrases = {"writer": "some-model", "url": server.url}
    play("run", strategy={"name": "fedar", "encoder": "random", "phrases": phrases}, rounds=1)
    seen = [(path, headers["Authorization"], model) for path, headers, model in server.seen]
    assert seen == [("/v1/chat/completions", f"Bearer {KEY}", "some-model")] * 4
    assert tomllib.loads(Path("run/strategy/phrases.toml").read_text())["2"][:2] == ["red", "round"]
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert not [file for file in files if KEY.encode() in file.read_bytes()]


def test_an_address_may_not_hold_a_key(server):
    for url in (server.url.replace("//", f"//me:{KEY}@"), f"{server.url}?key={KEY}"):
        with pytest.raises(InputError, match="may hold no key") as refusal:
            PhraseSource.from_table({"writer": "some-model", "url": url})
        assert KEY not in str(refusal.value)


def test_the_users_openai_account_is_not_sent_to_another_server(server, monkeypatch):
    monkeypatch.delenv(llm.KEY)
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "not-for-this-server")
    assert describe_a_cat(server) == PHRASES
    ((_, headers, _),) = server.seen
    assert "Authorization" not in headers
    assert "not-for-this-server" not in str(headers)


def test_a_busy_server_is_asked_again_when_it_says(server):
    server.retry_after = ["0.1", "0.1"]
    started = time.monotonic()
    assert describe_a_cat(server) == PHRASES
    assert time.monotonic() - started > 0.19
    assert len(server.seen) == 3


@pytest.mark.usefixtures("no_retries")
@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        (200, "<html>", "writer-bad-response"),
        (200, answer(None), "writer-bad-response"),
        (200, "[" * 100_000, "writer-bad-response"),
        (200, answer("No."), "too-few-phrases"),
        (200, answer("<think>\nlet me see\nfur\nears\na tail"), "too-few-phrases"),
        (401, f"wrong key {KEY}", "writer-key"),
        (429, "slow down", "writer-busy"),
        (307, "", "writer-bad-response"),
    ],
    ids=["html", "null", "nested", "refusal", "thinking", "key", "busy", "redirect"],
)
def test_a_bad_answer_is_explained(server, status, body, code):
    server.status, server.body = status, body
    with raises(f"strategy.{code}") as refusal:
        describe_a_cat(server)
    assert KEY not in str(refusal.value)
    assert {path for path, _, _ in server.seen} == {"/v1/chat/completions"}


@pytest.mark.usefixtures("no_retries")
def test_a_silent_server_is_given_up_on(server):
    server.silent = True
    with raises("strategy.writer-too-slow", server.url, "strategy.phrases.timeout"):
        describe_a_cat(server, timeout=0.2)


@pytest.mark.usefixtures("no_retries")
def test_a_server_that_hangs_up_is_named(server):
    server.silent = True
    server.closing.set()
    with raises("strategy.writer-unreachable", server.url):
        describe_a_cat(server)


def test_a_key_with_a_stray_character_is_not_sent(server, monkeypatch):
    monkeypatch.setenv(llm.KEY, "sk-…")
    with raises("strategy.writer-key", llm.KEY):
        describe_a_cat(server)
    assert not server.seen


def test_without_the_openai_package_the_extra_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with raises("strategy.missing-package", "`llm`"):
        describe_a_cat(server)
