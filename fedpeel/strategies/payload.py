"""A strategy's declaration of what its clients send."""

from dataclasses import dataclass

SUMS = "sums"
"""The key of exact sums over a client's samples. By default a site sends those only masked."""


@dataclass(frozen=True)
class Payload:
    """What a client's answers hold, besides the `weights` of the shared module.

    A client refuses to send a key that is not declared. A site compares the declaration with its
    policy before any training.

    Args:
        keys: The other keys of the dicts that the client's hooks return.
        state: The keys of `client.state` whose values may leave the client.

    Example:
        >>> class Prototypes(fedpeel.Strategy):
        ...     payload = fedpeel.Payload(keys=("means", "counts"))
    """

    keys: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
