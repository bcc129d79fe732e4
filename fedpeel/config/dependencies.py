"""A digest of a user's classes and functions, and of every value that they read.

Equal digests mean equal behaviour, so a comparison may reuse a run that has the same digest.
"""

import hashlib
import inspect
import os
import secrets
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import cached_property, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from fedpeel.config import code
from fedpeel.config.walker import Marker, code_blocks, names_in, operands, walk

_INDIRECT = {"open", "input", "eval", "exec", "globals", "__import__", "import_module"}
_READING = ("load", "read", "fromfile", "genfromtxt", "memmap", "urlopen")
_READING_METHODS = {"read_text", "read_bytes", "from_pretrained"}
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class _UnknownError(Exception):
    """The code may read something that no digest can cover, such as a file."""


def digest_of(references: Iterable[str]) -> str:
    """Return a digest of the referenced code and the values that it reads.

    If the code may read anything else, the digest is random, and so equals no other.
    """
    digest = hashlib.sha256()
    things = [code.load(each) for each in sorted(references)]
    try:
        for found in walk(things, _parts, revisits_tuples=True):
            fact = found.label if isinstance(found, Marker) else found
            digest.update(ascii(fact).encode() + b"\0")
    except (_UnknownError, RecursionError):
        return secrets.token_hex(32)
    return digest.hexdigest()


def _parts(thing: Any) -> Iterable[Any]:
    """Return everything in an object that can affect what it does."""
    if thing is os.environ:
        return ()  # `_of_function` adds only the variables that the code names
    if isinstance(thing, tuple | list):
        return thing
    if isinstance(thing, Mapping):
        return thing.items()
    if isinstance(thing, Set):
        return sorted(thing, key=repr)
    if isinstance(thing, Tensor):
        values = thing.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return str(thing.dtype), tuple(thing.shape), thing.requires_grad, values
    if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        return str(thing.dtype), thing.shape, hashlib.sha256(thing.tobytes()).digest()
    if isinstance(thing, partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, property | cached_property):
        return [thing.fget if isinstance(thing, property) else thing.func]
    if isinstance(thing, staticmethod | classmethod) or inspect.ismethod(thing):
        return thing.__func__, getattr(thing, "__self__", None)
    if isinstance(thing, ModuleType):
        return [thing.__name__]
    if inspect.isroutine(thing) or inspect.isclass(thing):
        if not _is_own(getattr(thing, "__module__", None)):
            return thing.__name__, getattr(thing, "__wrapped__", None)
        if isinstance(thing, FunctionType):
            return _of_function(thing)
        if inspect.isclass(thing):
            return _of_class(thing)
    return _pickled_parts(thing)


def _pickled_parts(thing: Any) -> Iterable[Any]:
    """Return the values from which pickle would rebuild the object."""
    try:
        reduced = thing.__reduce_ex__(4)
    except Exception:
        raise _UnknownError from None
    if isinstance(reduced, str):
        return reduced, getattr(thing, "__wrapped__", None)
    return type(thing), *(
        list(each) if isinstance(each, Iterator) else each for each in reduced[1:]
    )


def _of_class(cls: type) -> Iterable[Any]:
    generated = ("__", "_abc_", "model_")
    own = {
        name: value
        for name, value in vars(cls).items()
        if not name.startswith(generated) or isinstance(value, FunctionType)
    }
    fields = cls.model_fields.items() if issubclass(cls, BaseModel) else ()
    defaults = [(name, each.default, each.default_factory) for name, each in fields]
    return cls.__qualname__, cls.__bases__, own, defaults


def _of_function(function: FunctionType) -> Iterator[Any]:
    names = set(names_in(function.__code__))
    read = dict.fromkeys(operands(function.__code__, "LOAD_GLOBAL", "LOAD_NAME"))
    if _INDIRECT & read.keys() or _READING_METHODS & names:
        raise _UnknownError
    for block in code_blocks(function.__code__):
        constants = tuple(each for each in block.co_consts if not isinstance(each, CodeType))
        yield block.co_code, block.co_names, constants
        if {"environ", "getenv"} & names:
            yield tuple(
                os.environ.get(each) for each in constants if isinstance(each, str) and each
            )
    values = [function.__globals__.get(name) for name in read]
    values += [sys.modules.get(name) for name in operands(function.__code__, "IMPORT_NAME")]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    yield function.__defaults__, function.__kwdefaults__
    for value in values:
        yield from _reached(value, sorted(names), set())


def _reached(value: Any, names: list[str], visited: set[str]) -> Iterator[Any]:
    """Yield the value itself or, for a module, those of its attributes that are in `names`."""
    foreign = inspect.isroutine(value) and not _is_own(getattr(value, "__module__", None))
    if foreign and (value.__name__.startswith(_READING) or value.__name__ in _INDIRECT):
        raise _UnknownError
    if not isinstance(value, ModuleType):
        yield value
    elif value.__name__ not in visited:
        visited.add(value.__name__)
        for name in filter(vars(value).__contains__, names):
            yield from _reached(vars(value)[name], names, visited)


def _is_own(module: str | None) -> bool:
    """Return whether the user wrote this module. Installed libraries are assumed not to change."""
    if module == "__main__":
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return (
        bool(file)
        and not str(file).startswith(_LIBRARIES)
        and str(module).split(".")[0] != "fedpeel"
    )
