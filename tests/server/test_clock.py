"""The simulated clock and rounds that do not wait, against schedules that are timed by hand."""

from pathlib import Path

import pytest
import torch
from kit import Tapped, assert_same, go_on, play, raises, weights
from torch.testing import assert_close

from fedpeel import client_app
from fedpeel.report import findings, timing
from fedpeel.report.run_page import write_report
from fedpeel.server.devices import devices_for
from fedpeel.testing.grids import Reordering

EQUAL = {"partition": "iid", "clients": 4, "data.train-samples": 32}


@pytest.fixture(scope="module")
def flops(tmp_path_factory):
    """The FLOPs of one client's turn."""
    (count,) = set(play(tmp_path_factory.mktemp("run"), rounds=1, **EQUAL).clients.flops)
    return count


@pytest.fixture
def timed(flops):
    """A function that gives the settings under which the clients' turns take so many seconds."""

    def settings(*seconds):
        rows = "".join(f"{flops / own / 1e9!r},1e14\n" for own in seconds)
        Path("devices.csv").write_text(f"gflops,mbits\n{rows}")
        return EQUAL | {"clock": "devices.csv"}

    return settings


def counted(run):
    """Return the numbers of the clients whose updates each round has used."""
    rows = run.clients[run.clients.status == "ok"]
    return [[int(name[-1]) for name in own.client] for _, own in rows.groupby("round")]


def test_a_round_takes_as_long_as_its_slowest_client_computes_and_communicates():
    Path("my devices.csv").write_text(
        "Client;GFLOPS;Mbits-up;Mbits-down\neast;0,5;1;8\nwest;2;4;2\nnorth;9;0,1;80\nsouth;1;1;1\n"
    )
    run = play("run", clock="my devices.csv", compression="int8")
    speeds = {"east": (0.5, 1, 8), "west": (2, 4, 2), "north": (9, 0.1, 80)}
    seconds = [
        row.flops / 1e9 / gflops + 8e-6 * (row.bytes_up / up + row.bytes_down / down)
        for row in run.clients.itertuples()
        for gflops, up, down in [speeds[row.client]]
    ]
    expected = run.clients.assign(own=seconds).groupby("round").own.max().cumsum()
    assert timing.clock(run).tolist() == pytest.approx(expected.tolist())


def test_phones_have_the_benchmarks_latencies():
    devices = devices_for("phones", [str(at) for at in range(10)], seed=0).values()
    latencies = sorted(0.6e9 / each.speed for each in devices)
    assert [latencies[at] for at in (0, 2, 7, 9)] == pytest.approx([0.009, 0.014, 0.194, 0.335])
    assert all(2e6 < 8 * each.up < 83e6 for each in devices)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("speed,mbits\n1,1\n", "no `gflops`"),
        ("gflops,mbits\n1,1\n0,1\n", "line 3"),
        ("gflops;mbits\n1,500;1\n", "1,500"),
        ("gflops;mbits\n5.000;2,5\n", "5.000"),
        ("client,gflops,mbits\neast,1,1\n", "north"),
    ],
)
def test_a_bad_table_of_devices_is_refused_before_any_work(text, named):
    Path("devices.csv").write_text(text)
    with raises("clock.bad-table", named):
        play("run", clock="devices.csv")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("settings", "kept", "length"),
    [
        ({"deadline": 5}, [0, 1, 2], 5),
        ({"deadline": 20}, [0, 1, 2, 3], 10),
        ({"deadline": 0.5}, [0, 1], 2),  # it waits for half of the clients
        ({"deadline": 0.5, "min-clients": 1}, [0], 1),
        ({"fraction": 0.5, "over-selection": 2}, [0, 1], 2),
        ({"deadline": 0.5, "secure-aggregation": True}, [0, 1, 2], 3),
    ],
)
def test_a_round_keeps_the_fastest_clients(timed, settings, kept, length):
    run = play("run", grid := Tapped(), rounds=2, **timed(1, 2, 3, 10), **settings)
    assert counted(run) == [kept, kept]
    assert timing.clock(run).tolist() == pytest.approx([length, 2 * length])
    assert any("No round has waited" in at for at in findings.cautions(run)) == (len(kept) < 4)
    if "secure-aggregation" not in settings:
        sent = [up for at, _, up in grid.exchanges if at.round == 2 and int(at.client[-1]) in kept]
        mean = sum(own["weights"]["head.bias"] for own in sent) / len(kept)
        assert_close(weights(run)["head.bias"], mean)


def test_fedbuff_follows_a_schedule_that_is_timed_by_hand(timed):
    strategy = {"name": "fedbuff", "eta": 0.7}
    run = play("run", grid := Tapped(), strategy=strategy, rounds=5, **timed(1, 2, 3.5, 7.2))
    assert counted(run) == [[0, 1], [0, 2], [0, 1], [0, 1], [2, 3]]
    assert timing.clock(run).tolist() == pytest.approx([2, 3.5, 4.5, 6.5, 7.2])
    ages = run.metrics.query("metric == 'staleness'").value.tolist()
    assert ages == [0, 0, 0, 1, 0, 1, 0, 0, 2, 4]
    expected = grid.exchanges[0][1]["weights"]["head.bias"]
    for (_, down, up), age in zip(grid.exchanges, ages, strict=True):
        change = up["weights"]["head.bias"] - down["weights"]["head.bias"]
        expected = expected + 0.7 / 2 * (1 + age) ** -0.5 * change
    assert_close(weights(run)["head.bias"], expected)


def test_a_free_client_takes_the_place_of_one_that_has_arrived(timed):
    run = play("run", strategy={"name": "fedbuff", "buffer": 2}, rounds=1, fraction=0.5, **timed(1))
    assert timing.clock(run).tolist() == pytest.approx([1])
    settings = timed(1, 1, 1, 50) | {"strategy": {"name": "fedbuff", "buffer": 3}, "fraction": 0.75}
    lengths = [timing.clock(play(f"run{at}", rounds=1, seed=at, **settings))[1] for at in range(3)]
    assert max(lengths) == pytest.approx(2)


def test_fedbuff_in_lockstep_is_fedavg(timed):
    buffered = play("fedbuff", strategy={"name": "fedbuff", "buffer": 4}, **timed(1))
    plain = play("fedavg", **timed(1))
    assert_close(weights(buffered), weights(plain), atol=1e-5, rtol=0)
    assert timing.clock(buffered).tolist() == pytest.approx(timing.clock(plain).tolist())


@pytest.mark.parametrize(
    ("discount", "s"),
    [
        ("none", lambda age: 1),
        ("polynomial", lambda age: 1 / (1 + age) ** 2),
        ("hinge", lambda age: 1 if age <= 1 else 1 / (2 * (age - 1) + 1)),
    ],
)
def test_fedasync_mixes_each_model_in_as_it_arrives(timed, discount, s):
    strategy = {"name": "fedasync", "alpha": 0.6, "discount": discount, "a": 2, "b": 1}
    run = play("run", grid := Tapped(), strategy=strategy, rounds=5, **timed(1, 2.5, 3.2, 9))
    assert counted(run) == [[0], [0], [1], [0], [2]]
    expected = grid.exchanges[0][1]["weights"]["head.bias"]
    for (_, _, up), age in zip(grid.exchanges, [0, 0, 2, 1, 4], strict=True):
        expected = (1 - 0.6 * s(age)) * expected + 0.6 * s(age) * up["weights"]["head.bias"]
    assert_close(weights(run)["head.bias"], expected)


@pytest.mark.parametrize(
    "settings",
    [{"strategy": "fedbuff", "compression": "top-k", "fraction": 0.75}, {"deadline": 4}],
    ids=str,
)
def test_a_resume_has_the_same_bits_and_times_without_the_table(timed, settings):
    settings |= timed(1, 2, 3.5, 7.2)
    whole, stopped = play("whole", rounds=5, **settings), play("stopped", rounds=3, **settings)
    Path("devices.csv").unlink()
    assert_same(go_on(stopped.path, Reordering(client_app.app), rounds=5), whole)


def test_the_cost_of_staleness_is_the_distance_from_the_fresh_update(timed):
    settings = timed(1, 2.5, 9, 9) | {"strategy": "fedasync", "rounds": 3}
    run = play("run", grid := Tapped(), **settings)
    answers = [
        each.payload["weights"]["head.weight"] for each in grid.replies if "weights" in each.payload
    ]
    before = weights(play("before", **settings | {"rounds": 2}))["head.weight"]
    stale, fresh = (
        answers[-2] - grid.exchanges[-1][1]["weights"]["head.weight"],
        answers[-1] - before,
    )
    (value,) = run.layers.query("metric == 'staleness_error' and layer == 'head'").value
    assert value == pytest.approx(float(torch.dist(stale, fresh) / fresh.norm()), rel=1e-4)
    page = write_report(run).read_text()
    assert "What staleness costs each layer" in page
    assert "On the simulated clock, the rounds took 2.5 s" in page


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"deadline": 1}, "settings.needs-clock"),
        ({"clock": "phone"}, "clock.bad-table"),
        ({"clock": "phones", "over-selection": 1.3}, "settings.invalid"),
        ({"strategy": "fedbuff", "deadline": 1}, "settings.invalid"),
        ({"strategy": {"name": "fedbuff", "buffer": 4}}, "settings.too-few-clients"),
        ({"strategy": "fedbuff", "dp.epsilon": 8}, "strategy.cannot-be-protected"),
        ({"strategy": "fedasync", "secure-aggregation": True}, "strategy.cannot-be-protected"),
    ],
    ids=str,
)
def test_timing_that_cannot_work_is_refused(settings, code):
    with raises(code):
        play("run", **settings)


def test_a_site_that_sends_most_updates_is_named(timed):
    settings = {"strategy": "fedasync", "rounds": 12}
    unequal = play("unequal", **timed(1, 9.5, 9.6, 9.7) | settings)
    assert "client-0 is the fastest site and sent 75" in " ".join(findings.cautions(unequal))
    assert timing.dominated(play("equal", **timed(1, 1, 1, 1) | settings)) == ""
