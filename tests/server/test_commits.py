"""What a round copies and writes, and that writing beside the next round loses nothing."""

import os
import threading
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch
from kit import Tapped, assert_same, go_on, manifest, play, raises, same_tensors, weights

from fedpeel import Run, Strategy
from fedpeel.report.display import Display
from fedpeel.runs import commits, store
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest
from fedpeel.strategies import Scaffold
from fedpeel.testing.device import stand_in_device
from fedpeel.trees import leaves

STATEFUL = {"strategy": "scaffold", "strategy.private": "head", "fraction": 0.67, "rounds": 4}


def test_inline_only_what_a_commit_names_is_packed_and_nothing_is_read_back(monkeypatch):
    calls, save = Counter(), safetensors.torch.save
    monkeypatch.setattr(safetensors.torch, "save", lambda flat: calls.update("w") or save(flat))
    monkeypatch.setattr(
        store, "unpack", lambda data, real=store.unpack: calls.update("r") or real(data)
    )
    totals = []
    for rounds in (2, 5):
        play(f"run{rounds}", strategy="fedper", rounds=rounds)
        totals.append(calls.copy())
        calls.clear()
    # Three clients' heads, and the server's weights, other tensors and confusion matrices.
    assert totals[1] - totals[0] == {"w": 3 * (3 + 3)}


def test_the_next_round_trains_while_a_commit_is_written(monkeypatch):
    began, waited, write = threading.Event(), [], Manifest.write

    class Signals(Strategy):
        def train(self, client):
            if client.round == 2:
                began.set()
            return super().train(client)

    def slow_write(own, path):
        if own.last.round == 1:
            waited.append(began.wait(60))
        write(own, path)

    monkeypatch.setattr(Manifest, "write", slow_write)
    assert_same(play("run", strategy=Signals), play("plain"))
    assert waited == [True, True]


@pytest.mark.parametrize("callback", [False, True])
def test_a_round_is_reported_only_once_it_is_on_the_disk(callback, monkeypatch):
    seen = []

    def look(*arguments):
        folder = RunFolder(Path("run"))
        folder.verify(folder.manifest())
        seen.append((arguments[-1].round, Run("run").summary["rounds"]))

    if not callback:
        monkeypatch.setattr(Display, "round_done", lambda _, result, remark: look(result))
    play("run", **STATEFUL, callbacks=[look] if callback else [])
    assert seen == [(at, at) for at in range(1, 5)]


def test_each_file_that_a_commit_names_is_synced_before_the_manifest_is_renamed(monkeypatch):
    synced, checked, replace, fsync = set(), [], os.replace, os.fsync

    def renaming(source, target):
        if Path(target).name == "manifest.json":
            named = Manifest.read(Path(source))
            files = [Path(source), *map(Path, ("run/checkpoint/server", "run/checkpoint/clients"))]
            files += [Path(f"run/{table}.csv") for table in named.tables]
            for kind, names in (
                ("server", named.server_names()),
                ("clients", named.client_names()),
            ):
                files += [Path(f"run/checkpoint/{kind}/{at}.safetensors") for at in names - {""}]
            checked.append({identity(file.stat()) for file in files} <= synced)
        replace(source, target)

    def identity(status):  # the system uses a deleted file's number again
        return status.st_ino, status.st_mtime_ns

    def syncing(file):
        fsync(file)
        synced.add(identity(os.fstat(file)))
        if any(os.path.samestat(os.fstat(file), at.stat()) for at in Path().glob("run/checkpoint")):
            checked.append("folder synced")

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "replace", renaming)
    play("run", **STATEFUL)
    assert checked == [True, "folder synced"] * 6


@pytest.mark.parametrize("room", [0, 30_000])
def test_states_that_do_not_fit_in_memory_give_the_same_run(room, monkeypatch):
    settings = STATEFUL | {"strategy": "fedfip", "keep": "best", "history": 1}
    settings |= {"data.validation": 0.2, "analysis.studies": ["attribution"]}
    held = play("held", **settings)
    monkeypatch.setattr(commits, "MOST_HELD_BYTES", room)
    assert_same(play("written", **settings), held)
    assert manifest(held)["history"] == manifest(Run("written"))["history"]


def test_a_failure_keeps_the_round_whose_commit_was_under_way(monkeypatch):
    failed, write = threading.Event(), Manifest.write

    class Fails(Scaffold):
        def round(self, server):
            if server.round == 3 and not failed.is_set():
                failed.set()
                raise KeyboardInterrupt
            super().round(server)

    def slow_write(own, path):
        if own.last.round == 2:
            failed.wait(60)
        write(own, path)

    monkeypatch.setattr(Manifest, "write", slow_write)
    with pytest.raises(KeyboardInterrupt, match="saved as of round 2"):
        play("run", strategy=Fails)
    assert_same(go_on("run"), play("unbroken", strategy=Fails))


def test_a_large_state_has_the_name_and_the_mode_of_a_packed_one(monkeypatch):
    packed = play("packed", **STATEFUL)
    monkeypatch.setattr(store, "_LARGE_BYTES", 1)
    assert_same(play("streamed", **STATEFUL), packed)
    files = [*Path().glob("*/checkpoint/*/*.safetensors")]
    assert len({file.stat().st_mode for file in files}) == 1
    with raises("run.unwritable", "nowhere"):
        store.Store(Path("nowhere")).save({"a": torch.ones(3)})


def test_hooks_may_change_what_they_are_given_and_others_do_not_see_it():
    class Vandal(Strategy):
        def receive(self, client):
            super().receive(client)
            for tensor in client.received["weights"].values():
                tensor.zero_()

        def aggregate(self, server, updates):
            def after_wiping_the_model():
                for update in updates:
                    for tensor in self.weights(server.modules).values():
                        tensor.zero_()
                    yield update

            super().aggregate(server, after_wiping_the_model())

    assert_same(play("run", strategy=Vandal), play("plain"))


class OwnServer(Strategy):
    def aggregate(self, server, updates):
        updates = list(updates)
        for tree in (server.modules.state_dict(), *(update.payload for update in updates)):
            assert all(tensor.is_cpu for _, tensor in leaves(tree))
        super().aggregate(server, iter(updates))


@pytest.mark.parametrize(
    ("strategy", "stays"),
    [
        ("fedavg", True),
        ({"name": "l-dawa", "rule.warm-up": 0}, True),
        ("scaffold", True),
        (OwnServer, False),
    ],
    ids=str,
)
def test_inline_the_sum_is_on_the_device_unless_the_server_half_is_a_users(strategy, stays):
    grid, settings = Tapped(), {"strategy": strategy, "model": "mlp", "rounds": 2, "data.limit": 48}
    with stand_in_device() as device:
        run = play("run", grid, device=device, **settings)
    for _, down, up in grid.exchanges:
        assert {tensor.is_cpu for _, tensor in leaves(down)} == {not stays}
        assert not any(tensor.is_cpu for _, tensor in leaves(up))
    assert same_tensors(weights(run), weights(play("cpu", **settings)))
