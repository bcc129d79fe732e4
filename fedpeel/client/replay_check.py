"""Proving that a user's step does the same when a GPU replays it without its Python."""

from collections.abc import Hashable

import torch

from fedpeel.client.call import ClientCall
from fedpeel.errors import describe
from fedpeel.training.replay import CaptureError, ReplayPolicy
from fedpeel.transport.messages import Message, Request
from fedpeel.transport.timeout import ClientTimeout
from fedpeel.trees import Tree, copied, same_values


def check_replays(
    message: Message[Request], policy: ReplayPolicy, unchecked: dict[Hashable, int]
) -> None:
    """Run the hook eagerly and with these steps replayed, and allow them if no bit differs."""
    if not policy.enabled or all(policy.checked.get(at, 0) >= unchecked[at] for at in unchecked):
        return

    def outcome(replays: bool) -> Tree:
        call, policy.enabled = ClientCall(message), replays
        with call.running(deterministic=True):
            client, payload = call.run_hook()
            answer = {"payload": payload, "loss": torch.tensor(client.task_loss or 0)}
            return copied(call.whole_state(client) | answer, torch.device("cpu"))

    policy.checked |= {at: max(unchecked[at], policy.checked.get(at, 0)) for at in unchecked}
    try:
        if not same_values(outcome(replays=False), outcome(replays=True)):
            policy.disable("gives another result when it is replayed without its Python")
    except CaptureError as error:
        policy.disable(str(error))
    except (Exception, ClientTimeout) as error:
        policy.disable(f"fails when it is tried again ({describe(error)[:120]})")
