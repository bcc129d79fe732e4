"""Parts of an experiment that are chosen by name and have settings of their own."""

import inspect
from collections.abc import Mapping
from importlib import metadata
from typing import Annotated, Any, Generic, TypeVar, cast

from pydantic import BeforeValidator, PlainValidator, model_validator

from fedpeel.config import code
from fedpeel.config.base import Settings
from fedpeel.text import listed, suggest

_names: dict[type, str] = {}


class Named(Settings):
    """Settings with a `name`, which may be given alone."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | cls) else {"name": value}


class Component(Settings):
    """Settings with behaviour: a strategy, a partition, a task."""

    @property
    def name(self) -> str:
        """What a user writes to choose this class."""
        return _names.get(type(self)) or code.reference_to(type(self))

    def as_table(self) -> dict[str, Any]:
        return {"name": self.name, **super().as_table()}


C = TypeVar("C", bound=Component)


class Catalogue(Generic[C]):
    """The built-in components of one kind. Users' subclasses of `base` are accepted beside them."""

    def __init__(
        self, kind: str, base: type[Any], entries: Mapping[str, type[C]], group: str = ""
    ) -> None:
        """`group` is the entry points under which installed packages offer more."""
        self.kind, self.base, self.entries, self._group = kind, base, dict(entries), group
        _names.update({cls: name for name, cls in entries.items()})
        self.choice = PlainValidator(self.build)
        """Annotates a field that takes a name, a table with `name`, a class or an instance."""

    def installed(self) -> dict[str, str]:
        """Other packages' names, and the reference that each stands for. Ours come first."""
        points = metadata.entry_points(group=self._group) if self._group else ()
        return {each.name: each.value for each in points if each.name not in self.entries}

    def adopt(self, thing: Any) -> type[C] | None:
        """A component that stands for something else, such as another library's class."""
        return None

    def find(self, name: Any) -> type[C]:
        if isinstance(name, str) and name in self.entries:
            return self.entries[name]
        if isinstance(name, str) and not code.is_reference(name) and name in self.installed():
            offered = self.find(self.installed()[name])
            if offered not in self.entries.values():
                _names[offered] = name
            return offered
        if isinstance(name, str) and not code.is_reference(name):
            hint = " A file needs its class too: `file.py:Name`." if name.endswith(".py") else ""
            known = [*self.entries, *self.installed()]
            raise ValueError(f"there is no {self.kind} `{name}`. {suggest(name, known)}{hint}")
        found = code.load(name) if isinstance(name, str) else name
        if inspect.isclass(found) and issubclass(found, self.base):
            return cast(type[C], found)
        if (adopted := self.adopt(found)) is None:
            raise ValueError(f"`{name}` is not a subclass of {self.base.__name__}.")
        _names[adopted] = name if isinstance(name, str) else code.reference_to(name)
        return adopted

    def having(self, key: str) -> list[str]:
        return [name for name, cls in self.entries.items() if cls.has_key(key)]

    def build(self, value: Any) -> C:
        if isinstance(value, self.base):
            return cast(C, value)
        table = dict(value) if isinstance(value, Mapping) else {"name": value}
        name = table.pop("name", next(iter(self.entries)))
        chosen = self.find(name)
        for key in table:
            if not chosen.has_key(key) and (owners := self.having(key)):
                raise ValueError(
                    f"`{self.kind}.{key}` is not a setting of {name}, "
                    f"but of {self.kind}={listed(owners)}."
                )
        return chosen.model_validate(table)


def _as_reference(value: Any) -> Any:
    if not (callable(value) or isinstance(value, str | int | float)):
        raise ValueError(f"give a name, a path or a function, not a {type(value).__name__}.")
    return code.reference_to(value) if callable(value) else value


Reference = Annotated[str, BeforeValidator(_as_reference)]
"""A name or a `file.py:name`. In Python, the function itself will do."""
