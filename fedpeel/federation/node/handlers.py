"""A client's steps: work on a round, measure the merged model, and export it."""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from fedpeel.analysis.layers import layer_distances
from fedpeel.errors import describe
from fedpeel.federation.deadline import Overdue
from fedpeel.federation.node import studying
from fedpeel.federation.node.failures import Handler, answer
from fedpeel.federation.node.measuring import measure
from fedpeel.federation.node.opening import own_code, site_for
from fedpeel.federation.node.premises import tidy
from fedpeel.federation.node.site import Site
from fedpeel.federation.node.turns import Turn
from fedpeel.federation.protocol import Letter, Reply, Request
from fedpeel.randomness import seeded
from fedpeel.runs.manifest import Manifest, Problem, Snapshot
from fedpeel.training.client import Client
from fedpeel.training.replay import CaptureError
from fedpeel.trees import Tensors, Tree, copied, first_non_finite, moved, numbers, same_values


def on_site(handler: Handler) -> Handler:
    """Shelve the states that came with the letter, and send back those that have no home here."""

    def handle(letter: Letter[Request]) -> Letter[Reply]:
        request = letter.header
        site = site_for(request.setup, letter.premises)
        if site.deployed and request.hook and not request.continues:
            tidy(site.folder, request)
        site.folder.take_client_files(letter.files)
        try:
            reply = handler(letter)
        except CaptureError as error:
            site.policy.disable(str(error))
            reply = handler(letter)
        if site.deployed:
            site.folder.clients.sync()
        if request.setup.folder:
            return reply
        named = {reply.header.state, reply.header.set_aside, *reply.header.export}
        files = site.folder.client_files(named)
        site.folder.clients.sweep()
        site.folder.scratch.sweep()
        return replace(reply, files=files)

    return handle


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


@on_site
def measure_post(letter: Letter[Request]) -> Letter[Reply]:
    """Rehearse the start of the next round, measure that model, and save nothing."""
    request, turn = letter.header, Turn(letter)
    with turn.running():
        site, client, came = turn.site, turn.client(), letter.payload.get("weights", {})
        own = client.model.state_dict()
        is_global = site.experiment.strategy.shared == "model" and (
            _as_they_came(own, came).keys() == own.keys()
        )
        post = measure(site, request.client, client.model, request.analyse)
        layers = {"post": post.layers}
        if request.set_aside:
            aside = turn.load("set_aside", site.folder.scratch)
            pre = moved({key: aside[key] for key in ("features", "parameters")}, site.device)
            layers["pair"] = layer_distances(
                post.features, post.parameters, pre["features"], pre["parameters"]
            )
        shared = {"global": post.counts} if is_global else _global_counts(site, client, came)
        return Letter(Reply(layers=layers), counts=copied({"post": post.counts} | shared))


@on_site
def study(letter: Letter[Request]) -> Letter[Reply]:
    turn = Turn(letter)
    with turn.running():
        site, client = turn.site, turn.client()
        pre = turn.load("set_aside", site.folder.scratch)["model"]
        return studying.study(site, client.who.name, client.model, pre)


@on_site
def export(letter: Letter[Request]) -> Letter[Reply]:
    """Save and score the client's *post* model. What is as it came is stored once for all."""
    turn = Turn(letter)
    with turn.running():
        site, client = turn.site, turn.client()
        final = measure(site, client.who.name, client.model, analyse=False)
        own = client.model.state_dict()
        common = _as_they_came(own, letter.payload.get("weights", {}))
        personal = {name: own[name] for name in own if name not in common}
        parts = [site.folder.clients.save(part) for part in (common, personal) if part]
        if site.deployed:
            _leave_usable(site, letter.header, parts)
        asked = letter.header.illustrator == client.who.name and not site.deployed
        exhibits = site.experiment.strategy.illustrate(client) if asked else []
        reply = Reply(export=parts, exhibits=exhibits)
        return Letter(reply, counts=copied({"final": final.counts}))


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


def _leave_usable(site: Site, request: Request, parts: list[str]) -> None:
    """Make the site's folder one that `fedpeel predict`, `evaluate` and `export` can open."""
    sizes = {name: who.samples for name, who in site.profiles.items()}
    manifest = Manifest(
        settings=site.experiment.as_table(),
        problem=Problem(
            classes=site.dataset.classes,
            preparation=site.dataset.preparation.model_dump(mode="json"),
            clients=sizes,
        ),
        data=site.digest,
        code=own_code(request.setup),
        last=Snapshot(round=request.round - 1),
        exports={request.client: parts},
        at_sites=request.setup.folder,
        site=request.client,
    )
    site.folder.keep_code(manifest.code)
    site.folder.write_manifest(manifest)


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


def _global_counts(site: Site, client: Client, came: Tensors) -> Tree:
    """The global model is the shared module, if all of it travels."""
    strategy = site.experiment.strategy
    if strategy.shared is None or not strategy.has_global_model():
        return {}
    module = client.modules[strategy.shared]
    own = module.state_dict()
    if any(name not in came or came[name].shape != own[name].shape for name in own):
        return {}
    strategy.load(client.modules, copied(came, site.device))
    return {"global": measure(site, client.who.name, module, analyse=False).counts}


def _as_they_came(own: Tensors, came: Tensors) -> Tensors:
    names = [name for name in own if name in came and own[name].shape == came[name].shape]
    equal = numbers([(own[name] == came[name].to(own[name].device)).all() for name in names])
    return {name: own[name] for name, same in zip(names, equal, strict=True) if same}
