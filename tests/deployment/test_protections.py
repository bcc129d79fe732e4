"""Secure aggregation, differential privacy and compression at sites."""

from dataclasses import replace
from pathlib import Path

import pytest
from kit import TINY, bits, play
from sites import NAMES, SMALL, Guarded, hook_of

from fedpeel import InputError
from fedpeel.transport import flower
from fedpeel.transport.messages import SECURE, TRAIN, Reply, Request

MASKED = {"secure-aggregation": True}


@pytest.fixture
def guarded(images, app):
    return Guarded({name: images / name for name in NAMES})


@pytest.mark.parametrize("settings", [MASKED, {"compression": "top-k"}], ids=str)
def test_sites_end_as_the_simulation_does_and_log_what_travels(settings, guarded, images):
    deployed = guarded.run_on("deployed", **settings)
    simulated = play("simulated", data=images, model="mlp", **SMALL | settings)
    assert bits(deployed) == bits(simulated)
    kinds = ("masked weights", "keys") if settings is MASKED else ("weights",)
    logged = sum(entry.sent.get(kind, 0) for entry in guarded.entries for kind in kinds)
    assert logged == deployed.summary["bytes_up"] == simulated.summary["bytes_up"]


def test_a_policy_demands_masks_whatever_the_server_planned(guarded):
    guarded.allow("north", **MASKED, outputs=["weights", "scores"])
    with pytest.raises(InputError, match=r"north: .* only masked\. Set secure-aggregation=true"):
        guarded.run_on("plain")
    assert guarded.run_on("alone", strategy="local", rounds=1).summary["status"] == "finished"
    assert guarded.run_on("masked", rounds=1, **MASKED).summary["status"] == "finished"

    request = next(at for at, _ in reversed(guarded.exchanges) if hook_of(at.header) == "train")
    planned = request.header.setup.experiment
    plain = planned.replace('"secure-aggregation": true', '"secure-aggregation": "false"')
    guarded.submit({})  # an operator who has signed a run without masks
    for text in (plain, planned.replace('"secure-aggregation": true,', "")):
        setup = request.header.setup.model_copy(update={"experiment": text})
        header = request.header.model_copy(update={"setup": setup, "client": "north", "state": ""})
        reply = asked(guarded, TRAIN, replace(request, header=header))
        assert (reply.header.failure.code, reply.payload) == ("site.masks-required", {})


def asked(guarded, kind, request):
    node = next(at for at, name in guarded.enrolled.items() if name == request.header.client)
    return flower.read(guarded.handle(flower.requests(guarded, kind, [(node, request)])[0]), Reply)


def test_a_site_answers_no_step_twice_and_keeps_no_secret_after_the_last(guarded):
    handle, repeated = guarded.handle, []

    def twice(message):
        reply = handle(message)
        if message.metadata.message_type in SECURE:
            repeated.append(flower.read(handle(message), Reply))
            assert flower.read(message, Request).header.secrets
        return reply

    guarded.handle = twice
    guarded.run_on("run", rounds=1, **MASKED)
    assert len(repeated) == 9
    assert all("answered this step" in at.header.failure.message for at in repeated)
    assert not any(at.payload for at in repeated)
    kept = [file.read_bytes() for file in Path().glob("*/state/runs/*/checkpoint/scratch/*")]
    assert kept
    assert not any(name in each for each in kept for name in (b'"seeds"', b'"shares"', b'"terms/'))


def test_masks_do_not_carry_a_forbidden_output(guarded):
    guarded.allow("north", outputs=["weights"])
    with pytest.raises(Exception, match="only 2 clients have sent their updates"):
        guarded.run_on("control", strategy="scaffold", **MASKED)
    assert any("sends other-tensors" in entry.failure for entry in guarded.entries)


def test_local_steps_are_refused_under_a_min_count_only_if_means_leave(guarded, monkeypatch):
    guarded.allow("north", **{"min-count": 2})
    monkeypatch.delitem(TINY, "epochs")
    settings = {"local-steps": 1, "rounds": 1}
    with pytest.raises(InputError, match=r"north: .*local-steps"):
        guarded.run_on("means", strategy="fedproto", **settings)
    assert guarded.run_on("counts", strategy="fedgen", **settings).summary["rounds"] == 1


@pytest.mark.parametrize("level", ["sample", "client"])
def test_a_site_that_joins_a_private_run_has_a_budget_of_its_own(level, images, app):
    places = {name: images / name for name in NAMES}
    settings = {"dp.epsilon": 3, "dp.level": level, "rounds": 3, "model": "small-convnet"}
    # The noise has no seed, and at the default clip it sometimes makes three clients diverge.
    settings |= {"dp.clip": 0.01, "callbacks": stop_after_round_1}
    with pytest.raises(Exception, match="enough"):
        Guarded({at: places[at] for at in NAMES[1:]}).run_on("run", **settings)
    run = Guarded(places).go_on("run", callbacks=[])
    assert run.clients.query("status == 'ok'").groupby("client").size().tolist() == [2, 3, 3]
    assert 2.99 < run.summary["privacy"]["epsilon"] <= 3


def stop_after_round_1(result):
    raise RuntimeError("enough")
