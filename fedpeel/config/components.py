"""Parts of an experiment that are chosen by name and have settings of their own."""

import inspect
from collections.abc import Mapping
from importlib import metadata
from typing import Annotated, Any, Generic, TypeVar, cast

from pydantic import BeforeValidator, PlainValidator, model_validator

from fedpeel.config import code
from fedpeel.config.base import Settings
from fedpeel.errors import InputError
from fedpeel.text import listed, suggest

_names: dict[type, str] = {}


class Named(Settings):
    """Settings that have a `name`. A bare name stands for a table that holds only that name."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | cls) else {"name": value}


class Component(Settings):
    """Settings that also have behaviour, such as a strategy, a partition or a task."""

    @property
    def name(self) -> str:
        """The name or reference by which a user chooses this class."""
        return _names.get(type(self)) or code.reference_to(type(self))

    def as_table(self) -> dict[str, Any]:
        return {"name": self.name, **super().as_table()}


C = TypeVar("C", bound=Component)


class Catalogue(Generic[C]):
    """The built-in components of one kind. A user's subclass of `base` is accepted too.

    Args:
        kind: The key that chooses a component, such as `strategy`.
        base: The class that all components of this kind derive from.
        entries: The built-in classes by name. The first is the default.
        group: The entry-point group under which installed packages offer more.
    """

    def __init__(
        self, kind: str, base: type[Any], entries: Mapping[str, type[C]], group: str = ""
    ) -> None:
        self.kind, self.base, self.entries, self._group = kind, base, dict(entries), group
        _names.update({cls: name for name, cls in entries.items()})
        self.choice = PlainValidator(self.build)
        """Validates a field that takes a name, a table with `name`, a class or an instance."""

    def installed(self) -> dict[str, str]:
        """Return the references that other packages offer, by name. A built-in name wins."""
        points = metadata.entry_points(group=self._group) if self._group else ()
        return {each.name: each.value for each in points if each.name not in self.entries}

    def adopt(self, thing: Any) -> type[C] | None:
        """Return a component that wraps `thing`, such as another library's class, or None."""
        return None

    def find(self, name: Any) -> type[C]:
        """Return the class for a name, for a reference, or for a class that was given in Python."""
        if isinstance(name, str) and not code.is_reference(name):
            return self._named(name)
        found = code.load(name) if isinstance(name, str) else name
        if inspect.isclass(found) and issubclass(found, self.base):
            return cast(type[C], found)
        if (adopted := self.adopt(found)) is None:
            raise InputError(
                f"`{name}` is not a subclass of {self.base.__name__}.", code="code.wrong-kind"
            )
        _names[adopted] = name if isinstance(name, str) else code.reference_to(name)
        return adopted

    def _named(self, name: str) -> type[C]:
        if name in self.entries:
            return self.entries[name]
        installed = self.installed()
        if name not in installed:
            advice = suggest(name, [*self.entries, *installed])
            if name.endswith(".py"):
                advice += " A file needs its class too: `file.py:Name`."
            raise InputError(
                f"there is no {self.kind} `{name}`. {advice}", code="settings.unknown-name"
            )
        offered = self.find(installed[name])
        if offered not in self.entries.values():
            _names[offered] = name
        return offered

    def having(self, key: str) -> list[str]:
        """Return the names of the built-in components that have this key."""
        return [name for name, cls in self.entries.items() if cls.has_key(key)]

    def build(self, value: Any) -> C:
        """Return the component for a name, a table with `name`, a class or an instance."""
        if isinstance(value, self.base):
            return cast(C, value)
        table = dict(value) if isinstance(value, Mapping) else {"name": value}
        name = table.pop("name", next(iter(self.entries)))
        chosen = self.find(name)
        for key in table:
            if not chosen.has_key(key) and (owners := self.having(key)):
                raise InputError(
                    f"`{self.kind}.{key}` is not a setting of {name}, "
                    f"but of {self.kind}={listed(owners)}.",
                    code="settings.unknown-key",
                )
        return chosen.model_validate(table)


def _as_reference(value: Any) -> Any:
    if not (callable(value) or isinstance(value, str | int | float)):
        raise ValueError(f"give a name, a path or a function, not a {type(value).__name__}.")
    return code.reference_to(value) if callable(value) else value


Reference = Annotated[str, BeforeValidator(_as_reference)]
"""A name, or a reference such as `file.py:name`. In Python, the function itself is accepted."""
