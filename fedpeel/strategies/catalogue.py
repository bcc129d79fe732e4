"""Finds a strategy by name: a built-in one, a user's, an installed package's, or Flower's."""

import inspect
from importlib import import_module
from typing import Any

from fedpeel.config import Catalogue
from fedpeel.errors import InputError
from fedpeel.strategies.base import Strategy

_HOST = "fedpeel.integrations.hosted.signatures"
"""The integration that runs Flower's strategies. It is imported only when a run names one."""


class Strategies(Catalogue[Strategy]):
    """The catalogue of strategies. It also accepts Flower's, as classes, instances or functions."""

    def adopt(self, thing: Any) -> type[Strategy] | None:
        """Return a strategy class that hosts `thing`, or None if `thing` cannot be Flower's."""
        lineage = {(each.__module__, each.__name__) for each in _classes_of(thing)}
        if ("flwr.server.strategy.strategy", "Strategy") in lineage:
            raise InputError(
                "this strategy uses Flower's older interface. Use its counterpart in "
                "flwr.serverapp.strategy.",
                code="strategy.flower-unsupported",
            )
        if not (_is_from_flower(thing) or _is_factory(thing)):
            return None
        host: type[Strategy] = import_module(_HOST).hosting(thing)
        return host

    def build(self, value: Any) -> Strategy:
        if _is_from_flower(value) and not inspect.isclass(value):
            value = import_module(_HOST).as_table(value)
        return super().build(value)


def _classes_of(thing: Any) -> tuple[type, ...]:
    return (thing if inspect.isclass(thing) else type(thing)).__mro__


def _is_factory(thing: Any) -> bool:
    """Return whether `thing` is a function that can be called without arguments."""
    if not inspect.isfunction(thing):
        return False
    parameters = inspect.signature(thing).parameters.values()
    return all(each.default is not each.empty for each in parameters)


def _is_from_flower(thing: Any) -> bool:
    return any(each.__module__ == "flwr.serverapp.strategy.strategy" for each in _classes_of(thing))
