"""What the engine may take for granted of a strategy, from whose code its hooks are."""

from fedpeel.strategies.adaptations import Adaptation
from fedpeel.strategies.base import Strategy, is_built_in
from fedpeel.strategies.payload import Payload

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


def only_loads(strategy: Strategy) -> bool:
    """Whether a client does nothing with what it receives but to copy the weights in."""
    return _inherits(strategy, "receive", "load") and not personalises(strategy)


def has_plain_step(strategy: Strategy) -> bool:
    """Whether it adds nothing to the task's loss and its gradients."""
    return _inherits(strategy, "loss", "gradients")


def has_steady_step(strategy: Strategy) -> bool:
    """Whether all that it adds follows from the tensors in the client's `state` and `received`."""
    return not has_plain_step(strategy) and _declares(strategy, "steady_step", "loss", "gradients")


def declared_payload(strategy: Strategy) -> Payload | None:
    """Return what the clients send besides the weights, or None if that is not known."""
    for cls in type(strategy).__mro__:
        if "payload" in vars(cls):
            return strategy.payload
        if not cls.__module__.startswith("fedpeel.") and vars(cls).keys() & {"train", "round"}:
            return None
    return None


def sends_nothing(strategy: Strategy) -> bool:
    return strategy.shared is None and strategy.uploads.startswith("nothing")


def only_combines(strategy: Strategy) -> bool:
    """Whether all that its server does with the updates is to give them to its rule."""
    return _inherits(strategy, "round", "aggregate")


def aggregates_sums(strategy: Strategy) -> bool:
    return _inherits(strategy, "round") and _declares(strategy, "aggregates_sums", "aggregate")


def fits_once(strategy: Strategy) -> bool:
    hooks = "receive", "train", "loss", "gradients"
    return _inherits(strategy, "round") and _declares(strategy, "fits_once", *hooks)


def personalises(strategy: Strategy) -> bool:
    return not _inherits(strategy, "personalise") or type(strategy.adapt) is not Adaptation


def _declares(strategy: Strategy, trait: str, *hooks: str) -> bool:
    """The default hooks have it. A class that overrides one has to declare it anew."""
    for cls in type(strategy).__mro__:
        if not vars(cls).keys().isdisjoint({trait, *hooks}):
            return cls is Strategy or bool(vars(cls).get(trait))
    return False


def _inherits(strategy: Strategy, *hooks: str) -> bool:
    return all(getattr(type(strategy), hook) is getattr(Strategy, hook) for hook in hooks)
