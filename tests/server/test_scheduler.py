"""The scheduler decides whose updates a round aggregates, and which model each has trained from."""

import pytest
from kit import bits, go_on, manifest, play, same_tensors

from fedpeel.runs.manifest import Assignment
from fedpeel.server.scheduler import Synchronous, Turns
from fedpeel.testing.grids import Tapped

SMALL = {"data.limit": 48, "analysis.every": 0, "evaluate.every": 9}


class WestIsSlow(Synchronous):
    """West's update arrives two rounds after it has been sent a model."""

    def next_round(self, start, clients):
        due = [turn for turn in super().next_round(start, clients).due if turn.client != "west"]
        if not start.queue:
            return Turns(
                due, [Assignment(client="west", version=start.version, time=start.round + 3)]
            )
        if start.queue[0].time == start.round + 1:
            return Turns(due + start.queue, [])
        return Turns(due, start.queue)


@pytest.fixture(autouse=True)
def slow_west(monkeypatch):
    monkeypatch.setattr("fedpeel.server.coordinator.Synchronous", WestIsSlow)


def test_a_late_client_trains_from_the_model_of_the_round_in_which_its_turn_began():
    play("run", tapped := Tapped(), rounds=6, **SMALL)
    sent = {(at.round, at.client): down["weights"] for at, down, _ in tapped.exchanges}
    assert [round for round, client in sent if client == "west"] == [3, 6]
    assert same_tensors(sent[3, "west"], sent[1, "east"])
    assert same_tensors(sent[6, "west"], sent[4, "east"])
    assert not same_tensors(sent[6, "west"], sent[6, "east"])


def test_the_queue_and_its_models_are_committed_so_that_a_resume_has_the_same_bits():
    stopped = play("stopped", rounds=5, **SMALL)
    (waiting,) = manifest(stopped)["last"]["queue"]
    assert (waiting["client"], waiting["version"]["round"], waiting["time"]) == ("west", 3, 6)
    resumed, unbroken = go_on(stopped.path, rounds=6), play("unbroken", rounds=6, **SMALL)
    assert bits(resumed) == bits(unbroken)
