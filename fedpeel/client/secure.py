"""A client's steps in a secure aggregation, after it has trained."""

import time

from fedpeel.client.runtime import ClientRuntime
from fedpeel.client.states import states_for
from fedpeel.errors import RefusedError
from fedpeel.threads import pinned_threads
from fedpeel.transport.messages import (
    MASK,
    SHARE,
    UNMASK,
    Message,
    Reply,
    SecureReply,
    SecureRequest,
)
from fedpeel.transport.timeout import within
from fedpeel.updates.secure import protocol

_STEPS = {SHARE: protocol.share, MASK: protocol.mask, UNMASK: protocol.unmask}


def step(kind: str, runtime: ClientRuntime, message: Message[SecureRequest]) -> Message[Reply]:
    """Take one step. A site deletes its secrets before it answers, so it cannot be asked twice."""
    started, name, scratch = time.perf_counter(), message.header.secrets, runtime.folder.scratch
    states, experiment = states_for(runtime.folder, message), runtime.experiment
    if runtime.deployed and not scratch.has(name):
        raise RefusedError(
            "It has answered this step of the secure aggregation already.",
            code="privacy.step-repeated",
        )
    with pinned_threads(experiment.threads or 1), within(experiment.timeout, 0):
        answer, kept = _STEPS[kind](states.get(name), message.payload)
    if runtime.deployed:
        scratch.remove(name)
    header = SecureReply(secrets=states.put(kept), seconds=time.perf_counter() - started)
    return states.handed_over(Message(header, answer))
