"""A client's part in a secure aggregation, once it has trained."""

from fedpeel.client.call import ClientCall
from fedpeel.errors import RefusedError
from fedpeel.strategies import sums
from fedpeel.training.client import Client
from fedpeel.transport.messages import MASK, SHARE, UNMASK, Message, Reply
from fedpeel.trees import Tree
from fedpeel.updates.secure import protocol

STEPS = {SHARE: protocol.share, MASK: protocol.mask, UNMASK: protocol.unmask}


def withhold(call: ClientCall, client: Client, update: Tree) -> tuple[Tree, str]:
    """Set the update aside. What travels in its place, and the name of the client's secrets."""
    answer, held = protocol.advertise(sums.terms(call.runtime.experiment.strategy, client, update))
    weight = {"weight": update["weight"]} if "weight" in update else {}
    return answer | weight, call.save("secrets", call.runtime.folder.scratch, held)


def step(kind: str, call: ClientCall) -> Message[Reply]:
    """A site destroys its secrets before it answers from them, so it cannot be asked twice."""
    scratch, name = call.runtime.folder.scratch, call.request.secrets
    if call.runtime.deployed and not scratch.has(name):
        raise RefusedError("It has answered this step of the secure aggregation already.")
    held = call.load("secrets", scratch)
    answer, kept = STEPS[kind](held, call.message.payload)
    if call.runtime.deployed:
        scratch.remove(name)
    secrets = call.save("secrets", scratch, kept)
    return Message(Reply(secrets=secrets, seconds=call.seconds), answer, states=call.states)
