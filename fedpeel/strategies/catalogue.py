"""Finding a strategy: ours, a user's, an installed package's, or Flower's."""

import inspect
from typing import Any

from fedpeel.config import Catalogue
from fedpeel.strategies.base import Strategy


class Strategies(Catalogue[Strategy]):
    def adopt(self, thing: Any) -> type[Strategy] | None:
        lineage = {(each.__module__, each.__name__) for each in _classes_of(thing)}
        if ("flwr.server.strategy.strategy", "Strategy") in lineage:
            raise ValueError(
                "this strategy is of Flower's older interface. Use its counterpart in "
                "flwr.serverapp.strategy."
            )
        if not (_is_flowers(thing) or _needs_no_arguments(thing)):
            return None
        from fedpeel.integrations.hosted.signatures import hosting

        return hosting(thing)

    def build(self, value: Any) -> Strategy:
        if _is_flowers(value) and not inspect.isclass(value):
            from fedpeel.integrations.hosted.signatures import as_table

            value = as_table(value)
        return super().build(value)


def _classes_of(thing: Any) -> tuple[type, ...]:
    return (thing if inspect.isclass(thing) else type(thing)).__mro__


def _needs_no_arguments(thing: Any) -> bool:
    if not inspect.isfunction(thing):
        return False
    return all(
        each.default is not each.empty for each in inspect.signature(thing).parameters.values()
    )


def _is_flowers(thing: Any) -> bool:
    return any(each.__module__ == "flwr.serverapp.strategy.strategy" for each in _classes_of(thing))
