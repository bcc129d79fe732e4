"""Derives typed settings for a Flower strategy from the arguments of its constructor."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

from flwr.serverapp import strategy as flower
from pydantic import Field, PlainValidator, create_model, model_validator

from fedpeel.errors import InputError, code_of, located
from fedpeel.integrations.hosted.adapter import Hosted

_PLAIN: dict[str, Any] = {"int": int, "float": float, "str": str, "bool": bool}
# Arguments with these endings are not offered as settings. They set the layout of messages, or
# belong to Flower's own evaluation.
_NOT_THE_USERS = ("_key", "_aggr_fn", "_evaluate", "_evaluate_nodes", "accountant")


@cache
def hosting(thing: Any) -> type[Hosted]:
    """Return a strategy class that hosts a Flower strategy's class, instance or factory."""
    arguments = dict(_arguments(thing)) if inspect.isclass(thing) else {}
    keys = {name: _key(name) for name in arguments}

    class Base(Hosted):
        def make(self) -> Any:
            given = {name: getattr(self, key) for name, key in keys.items()}
            try:
                made = _made(thing, given)
            except Exception as error:
                raise InputError(
                    f"{self.name} could not be built: {located(error)}",
                    code=code_of(error, "strategy.flower-not-built"),
                ) from None
            if not isinstance(made, flower.Strategy):
                raise InputError(
                    f"{self.name} is not a subclass of Strategy, and does not return a Flower "
                    "strategy.",
                    code="strategy.not-a-strategy",
                )
            return made

        @model_validator(mode="after")
        def _check_that_it_builds(self) -> Any:
            self.make()
            return self

    fields: Any = {keys[name]: _field(each) for name, each in arguments.items()}
    name, about = getattr(thing, "__name__", "Hosted"), inspect.getdoc(thing) or ""
    return create_model(name, __base__=Base, __doc__=about.partition("\n\n")[0], **fields)


def as_table(instance: flower.Strategy) -> dict[str, Any]:
    """Return an instance's class and arguments, which is the form that a run can record."""
    table: dict[str, Any] = {"name": type(instance)}
    arguments = {name: getattr(instance, name, None) for name, _ in _arguments(type(instance))}
    with suppress(Exception):
        if vars(type(instance)(**arguments)) == vars(instance):
            return table | {_key(name): value for name, value in arguments.items()}
    raise InputError(
        f"This {type(instance).__name__} cannot be rebuilt from its attributes. Give its class and "
        "arguments, as {'name': TheClass, ...}, or a function that returns it.",
        code="strategy.flower-not-built",
    )


def _made(thing: Any, given: dict[str, Any]) -> Any:
    if isinstance(thing, flower.Strategy):
        return copy.deepcopy(thing)
    return thing(
        **{name: at.make() if isinstance(at, Hosted) else at for name, at in given.items()}
    )


def _key(name: str) -> str:
    """Return the setting for a constructor's argument, renamed if fedpeel uses that name."""
    if name == "strategy":
        return "inner"
    return f"flower_{name}" if hasattr(Hosted, name) or name in Hosted.model_fields else name


def _arguments(cls: type) -> Iterator[tuple[str, inspect.Parameter]]:
    """Yield the constructor's arguments that become settings.

    A constructor that takes **kwargs is assumed to pass them on to its parent's constructor.
    """
    seen = set()
    owners = [each for each in cls.__mro__[:-1] if "__init__" in vars(each)]
    for owner in owners:
        own = list(inspect.signature(vars(owner)["__init__"]).parameters.values())[1:]
        for each in own:
            named = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if named and each.name not in seen and not each.name.endswith(_NOT_THE_USERS):
                seen.add(each.name)
                # The subclass itself supplies its parent's required arguments. An argument
                # whose default is an object cannot be a setting.
                if isinstance(each.default, int | float | str | None) or (
                    owner is owners[0] and each.default is each.empty
                ):
                    yield each.name, each
        if not any(each.kind is each.VAR_KEYWORD for each in own):
            return


def _field(argument: inspect.Parameter) -> tuple[Any, Any]:
    """Return the type and the default of the setting for a constructor's argument."""
    if argument.name == "strategy":
        about = Field(description="The Flower strategy that it wraps.")
        return Annotated[Any, PlainValidator(_inner), about], _inner(
            "flwr.serverapp.strategy:FedAvg"
        )
    written = getattr(argument.annotation, "__name__", str(argument.annotation))
    kind = _PLAIN.get(written.removesuffix(" | None"), Any)
    if argument.default is None and kind is not Any:
        kind = kind | None
    return kind, ... if argument.default is argument.empty else argument.default


def _inner(value: Any) -> Hosted:
    from fedpeel.strategies import STRATEGIES

    inner = STRATEGIES.build(value)
    if not isinstance(inner, Hosted):
        raise ValueError("name a Flower strategy, such as flwr.serverapp.strategy:FedAvg.")
    return inner
