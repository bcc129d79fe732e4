"""What the engine may take for granted of a strategy, from whose code its hooks are."""

from fedpeel.strategies.base import Strategy, is_built_in

_SERVER_HALF = (
    *("start", "round", "send", "check", "aggregate", "exhibits"),
    *("kept_home", "weights", "resident", "load"),
)


def aggregates_anywhere(strategy: Strategy) -> bool:
    """Whether its server half works on any device, and neither changes nor keeps an update.

    Any other is given tensors of its own, on the CPU.
    """
    declared = is_built_in(strategy) and strategy.portable_server
    return is_built_in(strategy.rule) and (declared or _inherits(strategy, *_SERVER_HALF))


def sends_only_weights(strategy: Strategy) -> bool:
    """And so the same to every client."""
    return _inherits(strategy, "send", "weights", "kept_home")


def merges_plainly(strategy: Strategy) -> bool:
    """Whether all shared tensors come with each request, and replace the client's own."""
    return _inherits(strategy, "receive")


def has_plain_step(strategy: Strategy) -> bool:
    """Whether it adds nothing to the task's loss and its gradients."""
    return _inherits(strategy, "loss", "gradients")


def _inherits(strategy: Strategy, *hooks: str) -> bool:
    return all(getattr(type(strategy), hook) is getattr(Strategy, hook) for hook in hooks)
