"""Frozen, validated settings whose errors name the key."""

import ast
import inspect
import re
import textwrap
from collections.abc import Mapping
from enum import Enum
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Self, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from fedpeel.errors import InputError, code_of
from fedpeel.text import suggest


def hyphenated(name: str) -> str:
    """Return the key for a Python name: `batch-size` for `batch_size`, `lambda` for `lambda_`."""
    return name.rstrip("_").replace("_", "-")


class UnknownKeyError(InputError):
    """A key that no setting has. `Settings.from_table` adds the nearest of the `valid` keys."""

    def __init__(self, key: str, valid: list[str]) -> None:
        super().__init__(f"unknown key `{key}`", code="settings.unknown-key")
        self.key, self.valid = key, valid


class Settings(BaseModel):
    """A table of settings. Each typed field is a key, with `-` for `_`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=hyphenated,
        validate_by_name=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        fields = {hyphenated(name): field for name, field in cls.model_fields.items()}
        checked = dict(table)
        for key, value in table.items():
            if field := fields.get(hyphenated(key)):
                checked[key] = _completed(hyphenated(key), value, field)
            elif cls.model_config.get("extra") != "allow":
                raise UnknownKeyError(key, cls.dotted_keys())
        return checked

    @classmethod
    def dotted_keys(cls) -> list[str]:
        """Return the keys of this class, and those of the nested settings in its defaults."""
        keys = []
        for name, field in cls.model_fields.items():
            if not cls.has_key(name):
                continue
            key = hyphenated(name)
            keys.append(key)
            if isinstance(field.default, Settings):
                keys += [f"{key}.{inner}" for inner in field.default.dotted_keys()]
        return keys

    @classmethod
    def has_key(cls, key: str) -> bool:
        """Return whether users may set this key. A subclass may hide a field that it inherits."""
        return hyphenated(key) in map(hyphenated, cls.model_fields)

    @classmethod
    def description_of(cls, name: str) -> str:
        """Return a field's description, or the docstring below the field if it has none.

        pydantic could read them for every class, but that adds half a second to each start.
        """
        owner = next((at for at in cls.__mro__ if name in inspect.get_annotations(at)), cls)
        return cls.model_fields[name].description or _docstrings(owner).get(name, "")

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> Self:
        """Validate a table, and raise an `InputError` that names the key if a value is unusable."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            first = error.errors()[0]
            code = code_of(first.get("ctx", {}).get("error"), "settings.invalid")
            raise InputError(_explain(first), code=code) from None

    def as_table(self) -> dict[str, Any]:
        """Return the settings as TOML or JSON would hold them, without the unset values."""
        fields, table = type(self).model_fields, {}
        for name, value in self:
            is_key = name not in fields or self.has_key(name)
            if is_key and not _is_unset(value, fields.get(name)):
                table[hyphenated(name)] = _plain(value, hyphenated(name))
        return table


@cache
def _docstrings(cls: type) -> dict[str, str]:
    """Return the string below each annotated attribute. A class without source has none."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    except (OSError, TypeError, SyntaxError):
        return {}
    found = {}
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = text
    return found


def _is_unset(value: Any, field: FieldInfo | None) -> bool:
    return value is None and (field is None or field.default is None)


def _completed(key: str, value: Any, field: FieldInfo) -> Any:
    """Return a value in the form that its field expects.

    A single value becomes a list of one. A table without a `name` is merged into the default.
    """
    if isinstance(value, bool) and not re.search("bool|Any", str(field.annotation)):
        raise ValueError(f"`{key}` cannot be {str(value).lower()}.")
    if get_origin(field.annotation) in (tuple, list) and not isinstance(value, list | tuple):
        return [value]
    if isinstance(field.default, Settings) and isinstance(value, Mapping) and "name" not in value:
        return field.default.as_table() | {hyphenated(inner): value[inner] for inner in value}
    return value


def _plain(value: Any, key: str) -> Any:
    """Return a value in the types that TOML has."""
    if isinstance(value, Settings):
        return value.as_table()
    if isinstance(value, list | tuple):
        return [_plain(item, key) for item in value]
    if isinstance(value, dict):
        return {str(name): _plain(item, key) for name, item in value.items()}
    if isinstance(value, Enum):
        return _plain(value.value, key)
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, int | float | str):
        return value
    raise InputError(
        f"`{key}` is {value!r:.60}, which experiment.toml cannot hold. "
        "Use a number, text, true or false, or a list of those.",
        code="settings.cannot-be-saved",
    )


def _explain(error: ErrorDetails) -> str:
    """Return one of pydantic's errors as a message that names the dotted key."""
    # Besides keys, a location holds list positions and the members of unions.
    types = {"int", "float", "str", "bool", "constrained-int", "constrained-float"}
    path = [
        hyphenated(part)
        for part in error["loc"]
        if isinstance(part, str) and part not in types and "[" not in part
    ]
    key, cause = ".".join(path), error.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        prefix = f"{key}." if key else ""
        advice = suggest(prefix + hyphenated(cause.key), [prefix + name for name in cause.valid])
        return f"Unknown key `{prefix}{cause.key}`. {advice}"
    if cause is not None:
        return str(cause) if not key or f"`{key}." in str(cause) else f"{key}: {cause}"
    if error["type"] == "missing":
        return f"`{key}` has no default: give it a value."
    if error["type"] == "model_type":
        return f"`{key}` is a table of settings: write `{key}.KEY=VALUE`."
    problem = error["msg"].replace("Input should", "it must").split(", unable to")[0]
    return f"`{key}={error['input']}` is not possible: {problem}."
