"""Clients that fail, and runs that must then either be right or stop."""

from pathlib import Path

import pytest
from kit import Tapped, assert_same, bits, go_on, manifest, play, raises, start, words
from toys import Faulty

from fedpeel import Run, RunError, Strategy, client_app
from fedpeel.report.display import Display
from fedpeel.transport import flower, simulated, timeout
from fedpeel.transport.engines import InlineGrid
from fedpeel.transport.messages import EVALUATE, TRAIN, Request

EVERYBODY = ("east", "north", "west")


@pytest.fixture(scope="module")
def without_north(tmp_path_factory):
    return play(tmp_path_factory.mktemp("run"), strategy=Faulty(fault="raise"))


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("raise", "error: ValueError: the scanner is on fire (toys.py, line"),
        ("nan", "non-finite: weights/head.bias holds NaN"),
        ("shape", "rejected: head.bias has shape (1,), not (4,)"),
        ("missing", "rejected: head.bias is missing"),
        ("hang", "timeout: no answer within timeout=4 s"),
    ],
)
def test_a_failing_client_is_left_out_and_recorded(fault, status, without_north, capsys):
    run = play("run", strategy=Faulty(fault=fault), timeout=4)
    (row,) = run.clients[run.clients.status != "ok"].itertuples()
    assert (row.round, row.client) == (2, "north")
    assert row.status.startswith(status)
    assert bits(run) == bits(without_north)
    assert "round 2: north is left out" in capsys.readouterr().out


def test_a_clients_traceback_is_kept_in_the_run_folder(without_north):
    assert 'raise ValueError("the scanner' in (without_north.path / "errors.log").read_text()


def test_below_the_minimum_the_run_stops_and_goes_on_unharmed(tmp_path):
    flaky = Faulty(fault="raise", once=str(tmp_path / "happened"))
    with raises("round.too-few-answers", "2 of 3", "north: error", "scanner is on fire"):
        play("run", strategy=flaky, min_clients=3)
    assert (Run("run").summary["status"], Run("run").summary["rounds"]) == ("failed", 1)
    assert_same(go_on("run"), play("unbroken", strategy=flaky))


def test_a_run_cannot_succeed_with_every_client_failing():
    class Forgiving(Faulty):
        def aggregate(self, server, updates):
            try:
                list(updates)
            except Exception:
                return

    with raises("round.too-few-answers", "0 of 3"):
        play("run", strategy=Forgiving(fault="raise", clients=EVERYBODY))


def test_a_diverging_run_names_the_learning_rate():
    with pytest.raises(RunError, match=r"diverged.*lower lr than 1e\+12"):
        play("run", model="mlp", lr=1e12)


def test_a_run_whose_loss_explodes_without_overflowing_fails(capsys):
    with raises("run.diverged", "lower lr") as caught:
        play("run", lr=200, rounds=1)
    assert "resume" not in str(caught.value)
    assert "seems to diverge. Try a lower lr" in capsys.readouterr().out
    assert Run("run").summary["status"] == "failed"


def test_a_run_that_recovers_from_a_large_loss_finishes():
    class Noisy(Strategy):
        def aggregate(self, server, updates):
            super().aggregate(server, updates)
            factor = {1: 1e3, 2: 1e-3}.get(server.round, 1)
            server.modules["model"].head.weight.data *= factor

    run = play("run", strategy=Noisy, rounds=4, clip=1, epochs=2)
    assert manifest(run)["blew_up"] == 2


def test_a_strategy_that_never_combines_its_updates_fails():
    with raises("run.untrained", "Bulyan"):
        play("run", strategy="flwr.serverapp.strategy:Bulyan", rounds=1, partition="iid", clients=2)


def test_an_interrupt_is_no_clients_error_although_a_clean_up_then_fails():
    class Interrupted(Strategy):
        def loss(self, step):
            try:
                raise KeyboardInterrupt
            finally:
                raise NameError("the clean-up")

    with pytest.raises(KeyboardInterrupt):
        play("run", strategy=Interrupted, rounds=1)


def test_an_interrupt_that_the_caller_is_handling_does_not_stop_a_run():
    class Failing(Strategy):
        def train(self, client):
            assert client.who.name != "west"
            return super().train(client)

    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert play("run", strategy=Failing, rounds=1).summary["status"] == "finished"


def test_lack_of_memory_stops_the_run_instead_of_changing_its_result():
    with pytest.raises(RunError, match=r"out of memory.*batch-size"):
        play("run", strategy=Faulty(fault="memory"))


def test_a_state_that_has_vanished_is_an_error_and_not_a_fresh_start(tmp_path):
    def vandalise(result):
        for file in (tmp_path / "run/checkpoint/clients").iterdir():
            file.unlink()

    with raises("run.damaged"):
        play("run", strategy="fedper", callbacks=vandalise)


def test_an_error_in_the_servers_half_names_its_line():
    class Broken(Strategy):
        def aggregate(self, server, updates):
            server.state["count"] += 1

    with pytest.raises(RunError, match=r"KeyError: 'count' \(test_failures.py, line \d+\)"):
        play("run", strategy=Broken)


@pytest.fixture
def no_grace(monkeypatch):
    monkeypatch.setattr(timeout, "GRACE_SECONDS", 0)


class Withholding(InlineGrid):
    """Like Flower's grids, it keeps no time. One kind of message to north is never answered."""

    enforces_timeout = False

    def __init__(self, kind):
        super().__init__(client_app.app)
        self.kind = kind

    def pull_messages(self, message_ids):
        (message,) = (self._waiting[each] for each in message_ids)
        to_north = flower.read(message, Request).header.client == "north"
        withheld = to_north and message.metadata.message_type == self.kind
        return [] if withheld else super().pull_messages(message_ids)


def test_the_wait_for_a_silent_node_ends_and_says_whom_it_is_for(monkeypatch, no_grace):
    awaited = set()
    monkeypatch.setattr(Display, "waiting", lambda _, name, *times: awaited.add(name))
    run = play("run", Withholding(TRAIN), timeout=3, rounds=1)
    assert list(run.clients.status) == ["ok", "timeout: no answer within timeout=3 s", "ok"]
    assert awaited == {"north (round 1: train)"}


def test_a_failed_measurement_leaves_empty_cells_and_changes_nothing_else(no_grace):
    run, usual = play("run", Withholding(EVALUATE), timeout=3), play("usual")
    assert bits(run) == bits(usual)
    assert set(run.clients.status) == {"ok"}
    assert set(run.clients[run.clients.accuracy_post.isna()].client) == {"north"}
    others = usual.clients.query("round == 3 and client != 'north'")
    assert run.accuracy["pre"] == pytest.approx(others.accuracy_pre.mean())


def test_the_wait_for_a_first_node_ends(monkeypatch):
    grid = InlineGrid(client_app.app)
    grid.get_node_ids = list
    monkeypatch.setattr(simulated, "_NODE_SECONDS", 0.1)
    with raises("federation.too-few-sites", "0 of 1"):
        play("run", grid)


def test_dropout_is_seeded_and_absent_clients_are_never_asked():
    settings = {"client_dropout": 0.4, "clients": 6, "rounds": 10, "analysis.every": 0}
    grid = Tapped()
    run = play("first", grid, **settings)
    assert 12 < (run.clients.status == "dropout").sum() < 36
    present = run.clients[run.clients.status == "ok"]
    asked = {(request.round, request.client) for request, _, _ in grid.exchanges}
    assert asked == set(zip(present["round"], present.client, strict=True))
    assert list(play("other", strategy="local", **settings).clients.status) == list(
        run.clients.status
    )


def test_a_run_from_which_everybody_drops_out_changes_nothing_and_fails():
    for out, rounds in (("run", 2), ("shorter", 1)):
        with raises("run.untrained", "client-dropout"):
            play(out, client_dropout=0.999, rounds=rounds)
    run = Run("run")
    assert (set(run.clients.status), run.summary["status"]) == ({"dropout"}, "failed")
    assert run.accuracy == {"pre": None, "post": 0.25, "global": 0.25}  # untrained, so at chance
    assert bits(run) == bits(Run("shorter"))
    with raises("round.too-few-answers", "dropout"):
        play("strict", client_dropout=0.999, min_clients=1)


LEAVING = {
    "on import": "sys.exit(0)",
    "start": "class Own(Strategy):\n  def start(self, server): sys.exit(0)",
    "build": "class Own(Strategy):\n  def build(self, make, variant): sys.exit()",
    "train": "class Own(Strategy):\n  def train(self, client): sys.exit(0)",
    "aggregate": "class Own(Strategy):\n  def aggregate(self, server, updates): sys.exit(0)",
    "exhibits": "class Own(Strategy):\n  def exhibits(self, server): raise SystemExit(0)",
    "callback": "Own = Strategy\ndef watch(result): sys.exit(0)",
}


@pytest.mark.parametrize("source", LEAVING.values(), ids=LEAVING)
def test_sys_exit_in_a_users_code_is_a_failure(source, call):
    Path("own.py").write_text(
        f"import sys\nfrom fedpeel import Strategy\ndef watch(result): ...\n{source}\n"
    )
    status, _, error = call(
        "run", *words(strategy="own.py:Own", callbacks="own.py:watch", out="run")
    )
    assert status in (1, 2)
    assert "sys.exit(" in error
    assert not Path("run/summary.json").exists() or Run("run").summary["status"] == "failed"


def test_a_reader_that_closes_the_pipe_ends_the_command_in_silence():
    with start("run", *words(out="run")) as process:
        process.stdout.close()
        assert process.stderr.read() == ""
    assert process.returncode == 1
