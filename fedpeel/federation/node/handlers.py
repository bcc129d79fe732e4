"""A client's steps: work on a round, measure the merged model, and export it."""

import errno
import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from fedpeel.analysis.layers import layer_distances
from fedpeel.errors import InputError, RunError, describe, located
from fedpeel.federation.deadline import Overdue, within
from fedpeel.federation.node import studying
from fedpeel.federation.node.measuring import measure
from fedpeel.federation.node.opening import own_code, site_for
from fedpeel.federation.node.premises import tidy
from fedpeel.federation.node.site import Site
from fedpeel.federation.protocol import Failure, Letter, Reply, Request
from fedpeel.randomness import seeded
from fedpeel.runs.manifest import Manifest, Problem, Snapshot
from fedpeel.training.client import Client
from fedpeel.training.hardware import pinned_threads
from fedpeel.trees import Tensors, Tree, first_non_finite, moved, pack, unpack

Handler = Callable[[Letter[Request]], Letter[Reply]]


def answer(handler: Handler, letter: Letter[Request]) -> Letter[Reply]:
    """A failure is a reply too, so that the server learns what kind it was."""
    try:
        return handler(letter)
    except Overdue as overdue:
        return Letter(Reply(failure=Failure(kind="timeout", message=str(overdue))))
    except Exception as error:
        return Letter(Reply(failure=_failure(error)))


def on_stored_state(handler: Handler) -> Handler:
    """Shelve the states that came with the letter, and send back those that have no home here."""

    def handle(letter: Letter[Request]) -> Letter[Reply]:
        request = letter.header
        site = site_for(request.setup, letter.premises)
        if site.deployed and request.hook and not request.continues:
            tidy(site.folder, request)
        site.folder.take_client_files(letter.files)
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


@on_stored_state
def work(letter: Letter[Request]) -> Letter[Reply]:
    """Run one hook. `train` is a round's last, so the model is then the *pre* model."""
    request, started = letter.header, time.perf_counter()
    with _workspace(letter) as (site, client):
        strategy, last = site.experiment.strategy, request.hook == "train"
        with seeded(site.experiment.seed, client.round, client.who.name, "hook", request.hook):
            payload = getattr(strategy, request.hook)(client)
        if not isinstance(payload, dict):
            raise TypeError(f"`{request.hook}` must return a dict of tensors")
        lasting = _lasting(site, client) if last else _whole(client)
        if not math.isfinite(client.task_loss or 0):
            raise FloatingPointError(f"the loss is {client.task_loss}")
        # A method's `state` may hold infinity on purpose, as the start of a minimum.
        if path := first_non_finite(payload) or first_non_finite(lasting.get("modules", {})):
            raise FloatingPointError(f"{path} holds NaN or infinity")
        packed = pack(payload)
        reply = Reply(
            state=(site.folder.clients if last else site.folder.scratch).save(lasting),
            task_loss=client.task_loss,
            flops=client.data.meter.total if client.data.meter else 0,
            seconds=time.perf_counter() - started,
        )
        if not (last and request.evaluate):
            return Letter(reply, packed)
        pre = answer(lambda _: _measure_pre(site, client, request), letter)
        if pre.header.failure and pre.header.failure.kind == "fatal":
            return pre
        measured = pre.header.model_dump(include={"layers", "set_aside"})
        reply = reply.model_copy(update=measured | {"unmeasured": pre.header.failure})
        return Letter(reply, packed, pre.counts)


@on_stored_state
def measure_post(letter: Letter[Request]) -> Letter[Reply]:
    """Rehearse the start of the next round, measure that model, and save nothing."""
    request = letter.header
    with _workspace(letter) as (site, client):
        came = _weights_in(letter)
        own = client.model.state_dict()
        is_global = site.experiment.strategy.shared == "model" and all(
            _is_as_it_came(name, own, came) for name in own
        )
        post = measure(site, request.client, client.model, request.analyse)
        layers = {"post": post.layers}
        if request.set_aside:
            aside = site.folder.scratch.load(request.set_aside)
            pre = moved({key: aside[key] for key in ("features", "parameters")}, site.device)
            layers["pair"] = layer_distances(
                post.features, post.parameters, pre["features"], pre["parameters"]
            )
        shared = {"global": post.counts} if is_global else _global_counts(site, client, came)
        return Letter(Reply(layers=layers), counts=pack({"post": post.counts} | shared))


@on_stored_state
def study(letter: Letter[Request]) -> Letter[Reply]:
    with _workspace(letter) as (site, client):
        pre = site.folder.scratch.load(letter.header.set_aside)["model"]
        return studying.study(site, client.who.name, client.model, pre)


@on_stored_state
def export(letter: Letter[Request]) -> Letter[Reply]:
    """Save and score the client's *post* model. What is as it came is stored once for all."""
    with _workspace(letter) as (site, client):
        final = measure(site, client.who.name, client.model, analyse=False)
        own, came = client.model.state_dict(), _weights_in(letter)
        common = {name: own[name] for name in own if _is_as_it_came(name, own, came)}
        personal = {name: own[name] for name in own if name not in common}
        parts = [site.folder.clients.save(part) for part in (common, personal) if part]
        if site.deployed:
            _leave_usable(site, letter.header, parts)
        asked = letter.header.illustrator == client.who.name and not site.deployed
        exhibits = site.experiment.strategy.illustrate(client) if asked else []
        return Letter(Reply(export=parts, exhibits=exhibits), counts=pack({"final": final.counts}))


@contextmanager
def _workspace(letter: Letter[Request]) -> Iterator[tuple[Site, Client]]:
    """The client in the state that the request names, with what was sent merged in.

    Unless the request asks a hook, its model is then the post model.
    """
    request = letter.header
    site = site_for(request.setup, letter.premises)
    experiment, folder = site.experiment, site.folder
    stored = (folder.scratch if request.continues else folder.clients).load(request.state)
    try:
        with pinned_threads(experiment.threads or 1), within(experiment.timeout):
            client = site.lend(request.client, request.round, stored, unpack(letter.payload))
            if not request.continues:
                with seeded(experiment.seed, client.round, client.who.name, "receive"):
                    experiment.strategy.receive(client)
                    if client.round > 1:  # before that, nothing has been aggregated
                        experiment.strategy.adapt.apply(client)
                    if not request.hook:
                        experiment.strategy.personalise(client)
            yield site, client
    except BaseException:
        site.discard_modules()  # a hook that was cut short may have left more than tensors changed
        raise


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


def _measure_pre(site: Site, client: Client, request: Request) -> Letter[Reply]:
    pre = measure(site, client.who.name, client.model, request.analyse)
    aside = {"features": pre.features, "parameters": pre.parameters} if pre.features else {}
    if aside and client.who.name in request.studied:
        aside["model"] = client.model.state_dict()
    reply = Reply(layers={"pre": pre.layers}, set_aside=site.folder.scratch.save(aside))
    return Letter(reply, counts=pack({"pre": pre.counts}))


def _global_counts(site: Site, client: Client, came: Tensors) -> Tree:
    """The global model is the shared module, if all of it travels."""
    strategy = site.experiment.strategy
    if strategy.shared is None or not strategy.has_global_model():
        return {}
    module = client.modules[strategy.shared]
    own = module.state_dict()
    if any(name not in came or came[name].shape != own[name].shape for name in own):
        return {}
    strategy.load(client.modules, came)
    return {"global": measure(site, client.who.name, module, analyse=False).counts}


def _weights_in(letter: Letter[Request]) -> Tensors:
    """Unpacked anew, since `receive` is free to change what it was given."""
    weights: Tensors = unpack(letter.payload).get("weights", {})
    return weights


def _is_as_it_came(name: str, own: Tensors, came: Tensors) -> bool:
    return name in came and torch.equal(own[name].cpu(), came[name])


def _failure(error: Exception) -> Failure:
    trace = "".join(traceback.format_exception(error))
    out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if out_of_memory or "can't allocate memory" in str(error):
        message = "A client ran out of memory. Lower workers, batch-size or data.size."
        return Failure(kind="fatal", message=message, traceback=trace)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = f"A client could not use the disk: {error.strerror}. Make room."
        return Failure(kind="fatal", message=message, traceback=trace)
    if isinstance(error, InputError | RunError):
        return Failure(
            kind="input" if isinstance(error, InputError) else "fatal", message=str(error)
        )
    if isinstance(error, FloatingPointError):
        return Failure(kind="non-finite", message=str(error) or describe(error))
    return Failure(kind="error", message=located(error)[:500], traceback=trace)
