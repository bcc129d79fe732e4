"""A digest of all that a user's classes and functions read: their code, and the values it names.

Two equal digests mean the same behaviour. Where that cannot be known, no two are equal.
"""

import dis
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
from fedpeel.config.fingerprints import code_blocks

_PLAIN = (type(None), type(...), int, float, complex, str, bytes, range, slice)
_INDIRECT = {"open", "input", "eval", "exec", "globals", "__import__", "import_module"}
_READING = ("load", "read", "fromfile", "genfromtxt", "memmap", "urlopen")
_READING_METHODS = {"read_text", "read_bytes", "from_pretrained"}
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class _UnknownError(Exception):
    pass


def digest_of(references: Iterable[str]) -> str:
    digest, seen = hashlib.sha256(), dict[int, Any]()
    try:
        for fact in _facts([code.load(each) for each in sorted(references)], seen):
            digest.update(ascii(fact).encode() + b"\0")
    except (_UnknownError, RecursionError):
        return secrets.token_hex(32)
    return digest.hexdigest()


def _facts(thing: Any, seen: dict[int, Any]) -> Iterator[object]:
    if isinstance(thing, _PLAIN):
        yield thing
    elif id(thing) in seen and not isinstance(thing, tuple):
        yield "again", list(seen).index(id(thing))
    else:
        seen |= {} if isinstance(thing, tuple) else {id(thing): thing}
        yield type(thing).__name__
        for part in _parts(thing):
            yield from _facts(part, seen)
        yield "end"


def _parts(thing: Any) -> Iterable[Any]:
    if thing is os.environ:
        return ()  # the entries that the code names are among its constants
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
    blocks = list(code_blocks(function.__code__))
    names = {name for block in blocks for name in block.co_names}
    steps = [step for block in blocks for step in dis.get_instructions(block)]
    read = dict.fromkeys(s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    if _INDIRECT & read.keys() or _READING_METHODS & names:
        raise _UnknownError
    for block in blocks:
        constants = tuple(each for each in block.co_consts if not isinstance(each, CodeType))
        yield block.co_code, block.co_names, constants
        if {"environ", "getenv"} & names:
            yield tuple(
                os.environ.get(each) for each in constants if isinstance(each, str) and each
            )
    imported = (sys.modules.get(step.argval) for step in steps if step.opname == "IMPORT_NAME")
    values = [*map(function.__globals__.get, read), *imported]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    yield function.__defaults__, function.__kwdefaults__
    for value in values:
        yield from _reached(value, sorted(names), set())


def _reached(value: Any, names: list[str], visited: set[str]) -> Iterator[Any]:
    """Of a module, the attributes that the function may name."""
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
    """A library's code is taken to stay as it is."""
    if module == "__main__":
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return (
        bool(file)
        and not str(file).startswith(_LIBRARIES)
        and str(module).split(".")[0] != "fedpeel"
    )
