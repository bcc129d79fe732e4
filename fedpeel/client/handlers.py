"""Answering a request, and above all one to train."""

import math
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fedpeel.client import evaluation, preflight, secure, studies
from fedpeel.client.call import ClientCall
from fedpeel.client.context import tidy
from fedpeel.client.export import export
from fedpeel.client.failures import failure_of
from fedpeel.client.runtime import runtime_for
from fedpeel.client.self_check import begin_hook
from fedpeel.models.origins import without
from fedpeel.randomness import seeded
from fedpeel.strategies.base import shared_frozen
from fedpeel.text import listed
from fedpeel.training.client import Client
from fedpeel.training.noise import clipped
from fedpeel.training.replay_policy import GraphError
from fedpeel.transport import messages
from fedpeel.transport.messages import Message, Reply, Request
from fedpeel.transport.timeout import ClientTimeout
from fedpeel.trees import Tree, copied
from fedpeel.updates.compression import compressed

_PREFLIGHT = {
    messages.DESCRIBE: preflight.describe_clients,
    messages.REGISTER: preflight.describe_site,
}
_POST = {
    messages.EVALUATE: evaluation.evaluate_post,
    messages.STUDY: studies.study,
    messages.EXPORT: export,
}


def handle(kind: str, message: Message[Request]) -> Message[Reply]:
    """A failure is a reply too, so that the server learns what kind it was."""
    try:
        return _PREFLIGHT[kind](message) if kind in _PREFLIGHT else _with_states(kind, message)
    except (Exception, ClientTimeout, SystemExit) as error:
        site = str(message.node_config.get("name", ""))
        return Message(Reply(failure=failure_of(error), site=site))


def train(message: Message[Request]) -> Message[Reply]:
    """Run one hook. `train` is a round's last, so the model is then the *pre* model."""
    runtime = runtime_for(message.header.setup, message.node_config)
    _, finish = runtime.slots.started.pop(_key(message.header), (None, None))
    call, client, payload = (finish or begin_hook(ClientCall(message)))()
    with call.running():
        reply = _reply(call, client, payload)
    runtime.slots.grow()
    return reply


def train_ahead(message: Message[Request]) -> bool:
    """Give a GPU this request's training before `train` is asked for it. False: it has no room."""
    with suppress(Exception):  # `train` meets it again, and tells the server
        runtime, key = runtime_for(message.header.setup, message.node_config), _key(message.header)
        runtime.fast_path.follow(message.header.path)
        slots = runtime.slots
        if key not in slots.started and slots.have_room():
            runtime.folder.take_client_files(message.files)
            call = ClientCall(message)
            try:
                slots.started[key] = call.slot, begin_hook(call)
            except (Exception, ClientTimeout, GraphError, SystemExit) as error:
                slots.started[key] = call.slot, partial(_raise, error)
        return key in slots.started
    return False


def _reply(call: ClientCall, client: Client, payload: Tree) -> Message[Reply]:
    """Check and encode the update, save the state, and measure the pre model."""
    folder, experiment = call.runtime.folder, call.runtime.experiment
    payload, left_out = without(shared_frozen(experiment.strategy, client.modules), payload)
    last, payload = call.request.hook == "train", copied(payload)
    state = call.lasting_state(client) if last else call.whole_state(client)
    # A method's `state` may hold infinity on purpose, as the start of a minimum.
    path, task_loss = client._read_back({"update": payload, "own": state.get("modules", {})})
    if not math.isfinite(task_loss or 0):
        raise FloatingPointError(f"the loss is {task_loss}")
    if path:
        raise FloatingPointError(f"{path.partition('/')[2]} holds NaN or infinity")
    call.check_frozen()
    payload, secrets = _as_it_travels(call, client, payload) if last else (payload, "")
    if call.codec_state:
        state["codec"] = call.codec_state
    meter = client.data.meter
    if meter and meter.uncounted:
        call.runtime.note(f"The FLOPs leave out {listed(sorted(meter.uncounted))}.")
    header = Reply(
        state=call.save("state", folder.clients if last else folder.scratch, state),
        left_out=left_out,
        secrets=secrets,
        task_loss=task_loss,
        flops=meter.total if meter else 0,
        seconds=call.seconds,
    )
    reply = Message(header, payload, states=call.states)
    if not (last and call.request.evaluate):
        return reply
    try:
        return evaluation.evaluate_pre(call, client, reply)
    except (Exception, ClientTimeout) as error:
        if (failure := failure_of(error)).kind == "fatal":
            raise
        return replace(reply, header=header.model_copy(update={"unmeasured": failure}))


def _as_it_travels(call: ClientCall, client: Client, update: Tree) -> tuple[Tree, str]:
    """And the name of the client's secrets, if the update has to wait for its masks."""
    experiment = call.runtime.experiment
    if experiment.dp.protects("client"):
        came = client.received["weights"]
        update = {"weights": clipped(update["weights"], came, experiment.dp.clip)}
    if experiment.masks_updates:
        return secure.withhold(call, client, update)
    if experiment.compresses:
        with seeded(experiment.seed, client.round, client.who.name, "encode"):
            update, call.codec_state = compressed(
                experiment.compression, update, client.received, call.codec_state
            )
    return update, ""


def _with_states(kind: str, message: Message[Request]) -> Message[Reply]:
    """Store the states that came with the request, and send back those that cannot stay here."""
    request, runtime = message.header, runtime_for(message.header.setup, message.node_config)
    folder = runtime.folder
    if runtime.deployed and request.hook and not request.continues:
        tidy(folder, request)
    folder.take_client_files(message.files)
    reply = None
    while reply is None:
        try:
            reply = _answer(kind, message)
        except (Exception, GraphError) as error:
            if not runtime.fast_path.recovers_from(error):
                raise
    told = {"notes": list(runtime.notes), "path": runtime.fast_path.report}
    reply = replace(reply, header=reply.header.model_copy(update=told))
    if runtime.deployed:
        folder.clients.sync()
    if request.setup.folder:
        return reply
    left = reply.header
    files = folder.client_files({left.state, left.pre_state, left.secrets, *left.export})
    folder.clients.sweep([request.setup.frozen])
    folder.scratch.sweep()
    return replace(reply, files=files)


def _answer(kind: str, message: Message[Request]) -> Message[Reply]:
    if kind == messages.TRAIN:
        return train(message)
    call = ClientCall(message)
    if kind in secure.STEPS:
        with call.running():
            return secure.step(kind, call)
    with call.running(trains=True):  # a method may personalise the post model
        client = call.client()
    with call.running():
        return _POST[kind](call, client)


def _key(request: Request) -> Hashable:
    return request.round, request.client, request.hook, request.state


def _raise(error: BaseException) -> None:
    raise error
