"""What every strategy has to satisfy, with no code of its own."""

from dataclasses import replace

import pytest
import torch
import torch._lazy.ts_backend
from kit import TOYS, Tapped, assert_same, bits, go_on, manifest, play

from fedpeel import client_app
from fedpeel.engines import InlineGrid
from fedpeel.federation import wire
from fedpeel.federation.node import site
from fedpeel.federation.protocol import Failure, Letter, Reply, Request
from fedpeel.runs.folder import RunFolder
from fedpeel.strategies import STRATEGIES
from fedpeel.trees import leaves, pack, size_in_bytes

# Five clients with two classes each, three of them a round: each lacks classes and sits rounds out.
HARD = {
    "partition": "pathological",
    "clients": 5,
    "fraction": 0.6,
    "rounds": 4,
}


@pytest.fixture(
    scope="module", params=[*STRATEGIES.entries, f"{TOYS}:Census"], ids=lambda s: s[-9:]
)
def strategy(request):
    return request.param


@pytest.fixture(scope="module")
def usual(strategy, tmp_path_factory):
    grid = Tapped()
    run = play(tmp_path_factory.mktemp("usual"), grid, strategy=strategy, **HARD)
    run.exchanges = grid.exchanges
    return run


class Unruly(InlineGrid):
    """Handles each batch of messages backwards and twice: on a new worker, then on a used one."""

    def push_messages(self, messages):
        ids = super().push_messages(messages)
        self.replies = {each: self.handle(self._waiting.pop(each)) for each in reversed(ids)}
        return ids

    def pull_messages(self, message_ids):
        return [self.replies.pop(each) for each in message_ids]

    def handle(self, message):
        site.forget()
        first = wire.read(super().handle(message), Reply)
        for built in site.site_for(wire.read(message, Request).header.setup)._built.values():
            for tensor in built.modules.state_dict().values():
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
        torch.rand(7)
        reply = super().handle(message)
        second = wire.read(reply, Reply)
        assert (first.payload, first.header.state) == (second.payload, second.header.state)
        return reply


class Losing(InlineGrid):
    """Loses the first `train` of round 3: its request, or else the content of its reply."""

    def __init__(self, lose):
        super().__init__(client_app.app)
        self.lose = lose

    def handle(self, message):
        request = wire.read(message, Request).header
        lose = self.lose if (request.round, request.hook) == (3, "train") else None
        self.lose = None if lose else self.lose
        if lose == "request":
            return wire.reply(message, Letter(Reply(failure=Failure(kind="error", message="gone"))))
        reply = super().handle(message)
        if lose == "reply":
            spoiled = pack({"weights": {"head.bias": torch.tensor([torch.nan])}})
            return wire.reply(message, replace(wire.read(reply, Reply), payload=spoiled))
        return reply


def test_it_learns_well_above_chance(strategy):
    run = play("run", strategy=strategy, rounds=6, epochs=2, **{"analysis.every": 0})
    assert run.accuracy["pre"] > 0.6  # chance is 0.25
    assert run.accuracy["post"] > 0.45


def test_it_survives_partial_participation_and_missing_classes(usual):
    assert list(usual.clients.status) == ["ok"] * 12
    assert usual.clients[["accuracy_pre", "accuracy_post", "loss"]].notna().all(axis=None)
    assert len(manifest(usual)["exports"]) == 5


def test_order_repetition_and_reused_workers_change_no_bit(strategy, usual):
    assert_same(play("run", Unruly(client_app.app), strategy=strategy, **HARD), usual)


def test_another_seed_gives_other_bits(strategy, usual):
    assert bits(play("run", strategy=strategy, seed=1, **HARD | {"partition.seed": 0})) != bits(
        usual
    )


def test_stopping_and_going_on_changes_no_bit(strategy, usual):
    play("run", strategy=strategy, **HARD | {"rounds": 2})
    assert_same(go_on("run", rounds=4), usual)


def test_measuring_changes_no_bit(strategy, usual):
    run = play("run", strategy=strategy, analysis={"every": 0}, evaluate={"every": 9}, **HARD)
    assert bits(run) == bits(usual)
    assert run.layers.empty
    assert set(run.clients.dropna(subset="accuracy_pre")["round"]) == {4}


def test_a_rejected_reply_leaves_no_trace(strategy, usual):
    rejected = play("rejected", Losing("reply"), strategy=strategy, **HARD)
    unasked = play("unasked", Losing("request"), strategy=strategy, **HARD)
    assert bits(rejected) == bits(unasked) != bits(usual)
    assert rejected.clients.status.str.startswith("non-finite").sum() == 1


def test_what_stays_with_a_client_is_in_no_message(usual):
    strategy, store = STRATEGIES.build(usual.settings["strategy"]), RunFolder(usual.path).clients
    states = manifest(usual)["last"]["clients"].values()
    kept = [leaf for name in states for leaf in leaves(store.load(name).get("modules", {}))]
    sent = [leaf for _, down, up in usual.exchanges for leaf in leaves({"down": down, "up": up})]
    assert bool(kept) == bool(strategy.private or strategy.shared != "model")
    # By name, under any heading; and by value for matrices, which cannot be equal by chance.
    names = {path.split("/")[-1] for path, _ in kept if path.startswith(f"{strategy.shared}/")}
    assert not names & {path.split("/")[-1] for path, _ in sent}
    matrices = {t.numpy().tobytes() for path, t in kept if path.endswith("weight") and t.ndim > 1}
    assert not matrices & {tensor.numpy().tobytes() for _, tensor in sent}


def test_the_bytes_recorded_are_those_that_travelled(usual):
    assert usual.summary["bytes_down"] == sum(size_in_bytes(down) for _, down, _ in usual.exchanges)
    assert usual.summary["bytes_up"] == sum(size_in_bytes(up) for _, _, up in usual.exchanges)


def test_the_analysis_covers_every_client_of_every_round(usual):
    values = usual.layers.dropna(subset="value").groupby(["round", "client"])
    assert len(values) == 12
    for _, rows in values:
        found = set(zip(rows.metric, rows.stage, strict=True))
        assert found >= {("within_variance", "pre"), ("within_variance", "post")}
        assert found >= {("alignment", "post"), ("feature_mse", "pair"), ("parameter_l1", "pair")}


@pytest.fixture(scope="session")
def lazy_device():
    """It computes on the CPU but, like CUDA, refuses to mix with CPU tensors."""
    torch._lazy.ts_backend.init()
    with pytest.raises(RuntimeError):
        torch.ones(2, device="lazy") + torch.ones(2)
    return "lazy"


def test_it_keeps_its_tensors_on_one_device(strategy, lazy_device):
    settings = {"data.limit": 32, "partition": "iid", "clients": 2, "rounds": 2}
    run = play("run", strategy=strategy, device=lazy_device, **settings)
    assert list(run.clients.status) == ["ok"] * 4
    assert run.clients.accuracy_post.notna().all()
    assert set(run.layers.stage) == {"pre", "post", "pair"}
    assert len(manifest(run)["exports"]) == 2
