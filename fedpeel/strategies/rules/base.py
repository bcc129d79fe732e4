from collections.abc import Iterable

from fedpeel.config import Component
from fedpeel.strategies.server import Server, Update
from fedpeel.trees import Tensors


class Rule(Component):
    """How the server combines the clients' shared tensors."""

    def combine(self, server: Server, current: Tensors, updates: Iterable[Update]) -> Tensors:
        """The new shared tensors, from each update's `payload["weights"]`.

        They may have any dtype, since the caller restores the model's own, and a tensor that is
        left out stays as it is. What a rule needs next round goes in `server.state["rule"]`.
        """
        raise NotImplementedError
