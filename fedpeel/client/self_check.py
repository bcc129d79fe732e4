"""Running a client's hook on the fast path, and checking the result against eager training."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from fedpeel.client.call import ClientCall
from fedpeel.client.fast_path import Kinds, is_setback
from fedpeel.errors import describe
from fedpeel.training.client import Client
from fedpeel.transport.messages import TrainRequest
from fedpeel.trees import Tree, copied, leaves

_MOST_ROUNDING = 4
"""Where eager training does not repeat its own bits: the multiple of its spread that passes."""
_FAR = 1e100  # stands for NaN and infinity, so that two diverged results can be equal


class Trained(NamedTuple):
    """A hook's answer, and the client as the hook has left it."""

    call: ClientCall[TrainRequest]
    client: Client
    payload: Tree


def begin_hook(call: ClientCall[TrainRequest]) -> Callable[[], Trained]:
    """Start the hook, and return a function that waits for the GPU and checks the result."""
    runtime = call.runtime
    path = runtime.fast_path

    def kinds_used() -> Kinds:
        variant = runtime.variant(runtime.profiles[call.request.client])
        return path.kinds_used(call.request, variant, call.slot is runtime.slots.first)

    path.policy.used = {}
    try:
        trained = _run(call)
    except Exception as error:
        if is_setback(error) or not path.needs_check(call.request, kinds_used()):
            raise
        return partial(_after_error, call, describe(error))
    return partial(_checked, trained, kinds_used())


def _checked(fast: Trained, kinds: Kinds) -> Trained:
    """Return the fast result if its kind has passed before, and else the eager one."""
    call, path = fast.call, fast.call.runtime.fast_path
    if not path.needs_check(call.request, kinds):
        return fast
    found = _outcome(fast)
    eager = _run_eagerly(call)
    wanted = _outcome(eager)
    if (gap := _distance(found, wanted)) == 0:
        path.passed(call.request, kinds, "same bits")
        return eager
    eager = _run_eagerly(call)
    if gap <= _MOST_ROUNDING * _distance(_outcome(eager), wanted) < math.inf:
        path.passed(call.request, kinds, "within rounding")
    else:
        path.fail(f"they gave another result than eager training in round {call.request.round}")
    return eager


def _after_error(call: ClientCall[TrainRequest], error: str) -> Trained:
    """Return the eager result. If that raises too, the error was the client's own."""
    eager = _run_eagerly(call)
    call.runtime.fast_path.fail("a client failed with them, and not without", error)
    return eager


def _run(call: ClientCall[TrainRequest]) -> Trained:
    with call.running(trains=True, pauses=True):
        return Trained(call, *call.run_hook())


def _run_eagerly(call: ClientCall[TrainRequest]) -> Trained:
    """Run the hook again without graphs, on the process's own stream, after all other work."""
    call.runtime.slots.join()
    policy = call.runtime.fast_path.policy
    enabled, policy.enabled = policy.enabled, False
    try:
        return _run(call.again())
    finally:
        policy.enabled = enabled


def _outcome(trained: Trained) -> Tree:
    call, client, payload = trained
    with call.running():
        answer = {"payload": payload, "loss": torch.tensor(client.task_loss or 0.0)}
        return copied(call.whole_state(client) | answer, torch.device("cpu"))


def _distance(first: Tree, second: Tree) -> float:
    """Return the Euclidean distance of two trees, or infinity if their shapes differ."""
    ours, theirs = dict(leaves(first)), dict(leaves(second))
    if {at: ours[at].shape for at in ours} != {at: theirs[at].shape for at in theirs}:
        return math.inf
    gaps = []
    for path in (path for path in ours if not ours[path].equal(theirs[path])):
        wide = torch.promote_types(ours[path].dtype, torch.float64)
        one, other = (at[path].to(wide).nan_to_num(_FAR, _FAR, -_FAR) for at in (ours, theirs))
        gaps.append(float((one - other).norm()))
    return math.hypot(*gaps)
