"""From what a client's hook has returned to the reply: check, encode, save and measure."""

import math
from dataclasses import replace
from functools import partial

from fedpeel.client import evaluation
from fedpeel.client.call import ClientCall
from fedpeel.client.failures import failure_of
from fedpeel.errors import InputError
from fedpeel.models.origins import Origins, without
from fedpeel.strategies import Strategy, sums
from fedpeel.strategies.base import shared_frozen
from fedpeel.strategies.traits import declared_payload
from fedpeel.text import listed
from fedpeel.training.client import Client
from fedpeel.transport.messages import Message, TrainReply, TrainRequest
from fedpeel.transport.timeout import ClientTimeout
from fedpeel.trees import Tree, copied
from fedpeel.updates.pipeline import Sender


def reply(call: ClientCall[TrainRequest], client: Client, answer: Tree) -> Message[TrainReply]:
    """Return the reply. After `train`, which ends a round, the client's model is the pre model."""
    runtime, strategy = call.runtime, call.runtime.experiment.strategy
    ends_round = call.request.hook == "train"
    _check_declared(strategy, call.request.hook, answer)
    update, left_out = without(shared_frozen(strategy, client.modules), answer)
    update = copied(update)
    state = call.lasting_state(client) if ends_round else call.whole_state(client)
    task_loss = _check_finite(client, update, state)
    call.check_frozen()
    seed = runtime.experiment.seed, client.round, client.who.name
    sender = Sender(client, seed, partial(sums.terms, strategy, client), dict(call.stage_states))
    if ends_round:
        update = runtime.pipeline.send(update, sender)
    meter = client.data.meter
    if meter and meter.uncounted:
        runtime.note(f"The FLOPs leave out {listed(sorted(meter.uncounted))}.")
    header = TrainReply(
        state=call.states.put(state | sender.saved, lasting=ends_round),
        secrets=call.states.put(sender.secrets),
        dtypes=sender.dtypes,
        left_out=left_out,
        task_loss=task_loss,
        flops=meter.total if meter else 0,
        seconds=call.seconds,
    )
    message = Message(header, update)
    return _measured(call, client, message) if ends_round and call.request.evaluate else message


def _check_declared(strategy: Strategy, hook: str, answer: Tree) -> None:
    if (payload := declared_payload(strategy)) is None:
        return
    declared = {*payload.keys, "weights"} if strategy.shared else set(payload.keys)
    if undeclared := sorted(answer.keys() - declared):
        raise InputError(
            f"`{hook}` of {strategy.name} returns {listed(undeclared)}, which its `payload` does "
            "not declare. Name every key that it sends in fedpeel.Payload(keys=...).",
            code="strategy.undeclared-payload",
        )


def _check_finite(client: Client, update: Tree, state: Tree) -> float | None:
    """Return the task's loss, or raise FloatingPointError if training has diverged."""
    # A method's `state` may hold infinity on purpose, as the start of a minimum.
    own = {
        name: {
            key: tensors[key]
            for key in tensors
            if key not in Origins.of(client.modules[name]).frozen
        }
        for name, tensors in state.get("modules", {}).items()
    }
    path, task_loss = client._read_back({"update": update, "own": own})
    if not math.isfinite(task_loss or 0):
        raise FloatingPointError(f"the loss is {task_loss}")
    if path:
        raise FloatingPointError(f"{path.partition('/')[2]} holds NaN or infinity")
    return task_loss


def _measured(
    call: ClientCall[TrainRequest], client: Client, reply: Message[TrainReply]
) -> Message[TrainReply]:
    """Return the reply with the pre model's measurements. If they fail, the update counts."""
    try:
        return evaluation.evaluate_pre(call, client, reply)
    except (Exception, ClientTimeout) as error:
        if (failure := failure_of(error)).kind == "fatal":
            raise
        return replace(reply, header=reply.header.model_copy(update={"unmeasured": failure}))
