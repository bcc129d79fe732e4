"""A client's work on a round: run a hook, and answer with its update and the pre model's scores."""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from fedpeel.errors import describe
from fedpeel.federation.deadline import Overdue
from fedpeel.federation.node.failures import answer
from fedpeel.federation.node.measuring import measure
from fedpeel.federation.node.opening import site_for
from fedpeel.federation.node.site import Site
from fedpeel.federation.node.turns import Turn, on_site
from fedpeel.federation.protocol import Letter, Reply, Request
from fedpeel.randomness import seeded
from fedpeel.training.client import Client
from fedpeel.training.replay import CaptureError
from fedpeel.trees import Tree, copied, first_non_finite, same_values


@on_site
def work(letter: Letter[Request]) -> Letter[Reply]:
    """Run one hook. `train` is a round's last, so the model is then the *pre* model."""
    site = site_for(letter.header.setup, letter.premises)
    _, finish = site.started.pop(_key(letter.header), (None, None))
    reply: Letter[Reply] = (finish or _begin(Turn(letter)))()
    return replace(reply, header=reply.header.model_copy(update={"notes": list(site.notes)}))


def work_ahead(letter: Letter[Request]) -> bool:
    """Give a GPU this request's training before `work` is asked for it. False: it has no room."""
    with suppress(Exception):  # `work` meets it again, and tells the server
        site, key = site_for(letter.header.setup, letter.premises), _key(letter.header)
        if key not in site.started and len(site.started) < len(site.slots) > 1:
            site.folder.take_client_files(letter.files)
            turn = Turn(letter)
            try:
                site.started[key] = turn.slot, _begin(turn)
            except (Exception, Overdue, CaptureError) as error:
                site.started[key] = turn.slot, partial(_raise, error)
        return key in site.started
    return False


def _key(request: Request) -> Hashable:
    return request.round, request.client, request.hook, request.state


def _raise(error: BaseException) -> None:
    raise error


def _begin(turn: Turn) -> Callable[[], Letter[Reply]]:
    """Run the hook. A GPU may still be at it when this returns, and the result waits for that."""
    policy = turn.site.policy
    policy.unchecked = {}
    with turn.running(pauses=True):
        client, payload = _run_hook(turn)
    unchecked = policy.unchecked

    def finish() -> Letter[Reply]:
        with turn.running():
            reply = _reply(turn, client, payload)
        _check_replays(turn.letter, unchecked)
        return reply

    return finish


def _run_hook(turn: Turn) -> tuple[Client, Tree]:
    client, experiment, hook = turn.client(), turn.site.experiment, turn.request.hook
    with seeded(experiment.seed, client.round, client.who.name, "hook", hook):
        payload = getattr(experiment.strategy, hook)(client)
    if not isinstance(payload, dict):
        raise TypeError(f"`{hook}` must return a dict of tensors")
    return client, payload


def _reply(turn: Turn, client: Client, payload: Tree) -> Letter[Reply]:
    site, last, task_loss = turn.site, turn.request.hook == "train", client.task_loss
    lasting = _lasting(site, client) if last else _whole(client)
    if not math.isfinite(task_loss or 0):
        raise FloatingPointError(f"the loss is {task_loss}")
    payload = copied(payload)
    # A method's `state` may hold infinity on purpose, as the start of a minimum.
    if path := first_non_finite(payload) or first_non_finite(lasting.get("modules", {})):
        raise FloatingPointError(f"{path} holds NaN or infinity")
    reply = Reply(
        state=turn.save("state", site.folder.clients if last else site.folder.scratch, lasting),
        task_loss=task_loss,
        flops=client.data.meter.total if client.data.meter else 0,
        seconds=turn.seconds,
    )
    if not (last and turn.request.evaluate):
        return Letter(reply, payload, held=turn.held)
    pre = answer(lambda _: _measure_pre(turn, client), turn.letter)
    if pre.header.failure and pre.header.failure.kind == "fatal":
        return pre
    measured = pre.header.model_dump(include={"layers", "set_aside"})
    reply = reply.model_copy(update=measured | {"unmeasured": pre.header.failure})
    return Letter(reply, payload, pre.counts, turn.held)


def _check_replays(letter: Letter[Request], unchecked: dict[Hashable, int]) -> None:
    """Run the hook eagerly and with these steps replayed, and allow them if no bit differs."""
    policy = site_for(letter.header.setup, letter.premises).policy
    if not policy.enabled or all(policy.checked.get(at, 0) >= unchecked[at] for at in unchecked):
        return

    def outcome(replays: bool) -> Tree:
        turn, policy.enabled = Turn(letter), replays
        with turn.running(deterministic=True):
            client, payload = _run_hook(turn)
            left = _whole(client) | {
                "payload": payload,
                "loss": torch.tensor(client.task_loss or 0),
            }
            return copied(left, torch.device("cpu"))

    policy.checked |= {at: max(unchecked[at], policy.checked.get(at, 0)) for at in unchecked}
    try:
        if not same_values(outcome(replays=False), outcome(replays=True)):
            policy.disable("gives another result when it is replayed without its Python")
    except CaptureError as error:
        policy.disable(str(error))
    except (Exception, Overdue) as error:
        policy.disable(f"fails when it is tried again ({describe(error)[:120]})")


def _lasting(site: Site, client: Client) -> Tree:
    """`state`, and every tensor that does not travel."""
    modules = site.experiment.strategy.resident(client.modules)
    return {key: tree for key, tree in (("modules", modules), ("state", client.state)) if tree}


def _whole(client: Client) -> Tree:
    """All that the next exchange of this round needs in order to go on from here."""
    return {
        "modules": {name: module.state_dict() for name, module in client.modules.items()},
        "state": client.state,
        "received": client.received,
        "epochs": {name: torch.tensor(count) for name, count in client.epochs_done.items()},
    }


def _measure_pre(turn: Turn, client: Client) -> Letter[Reply]:
    site, request = turn.site, turn.request
    pre = measure(site, client.who.name, client.model, request.analyse)
    aside = {"features": pre.features, "parameters": pre.parameters} if pre.features else {}
    if aside and client.who.name in request.studied:
        aside["model"] = client.model.state_dict()
    name = turn.save("set_aside", site.folder.scratch, aside)
    reply = Reply(layers={"pre": pre.layers}, set_aside=name)
    return Letter(reply, counts=copied({"pre": pre.counts}))
