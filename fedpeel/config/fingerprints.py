"""Noticing that a user's code has changed, whether or not it lives in a file."""

import hashlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import nn

from fedpeel.config import code

_LIBRARIES = ("fedpeel", "pandas", "torch", "torchvision", "transformers")
_IMPORT = re.compile(r"^[ \t]*(?:from\s+([\w.]+)\s+)?import\s+(\([^)]*|[\w., ]*)", re.M)


def of_file(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def of_files(references: Iterable[str]) -> dict[str, str]:
    """For the files that the references name, and the modules beside them that those import."""
    files: set[Path] = set()
    for module in filter(None, map(code.home_of, references)):
        if root := _file_of(module):
            _collect(module, root.parent, files)
    return {str(file): of_file(file) for file in sorted(files)}


def of_objects(references: Iterable[str]) -> dict[str, str]:
    """For what no file can give back: a notebook's classes, closures, lambdas and partials."""
    return {
        reference: hashlib.sha256(ascii([*_essence(code.load(reference), [])]).encode()).hexdigest()
        for reference in references
        if not code.is_importable(reference)
    }


def changed(digests: dict[str, str]) -> Iterator[Path]:
    for name, digest in digests.items():
        if not Path(name).is_file() or of_file(Path(name)) != digest:
            yield Path(name)


def _collect(module: ModuleType, folder: Path, files: set[Path]) -> None:
    file = _file_of(module)
    if file is None or file in files or not file.is_relative_to(folder):
        return
    package = module.__name__.split(".")[0]
    if "site-packages" in file.relative_to(folder).parts or package in _LIBRARIES:
        return
    files.add(file)
    for package, rest in _IMPORT.findall(file.read_text(encoding="utf-8", errors="replace")):
        if package.startswith(".") and module.__package__:
            package = importlib.util.resolve_name(package, module.__package__)
        names = [f"{package}.{name}".lstrip(".") for name in re.findall(r"[\w.]+", rest)]
        for name in (package, *names):
            if name in sys.modules:
                _collect(sys.modules[name], folder, files)


def _file_of(module: ModuleType) -> Path | None:
    file = Path(getattr(module, "__file__", None) or "")
    return file.resolve() if file.suffix == ".py" and file.is_file() else None


def _essence(thing: Any, seen: list[Any]) -> Iterator[object]:
    """Bytecode and constants, and the same of the code and plain values that it refers to."""
    if thing is None or isinstance(thing, int | float | str | bytes):
        yield thing
    elif not any(thing is known for known in seen):
        seen.append(thing)
        for part in _parts(thing):
            yield from _essence(part, seen)


def _parts(thing: Any) -> Iterable[Any]:
    if isinstance(thing, tuple):
        return thing
    if isinstance(thing, CodeType):
        return thing.co_code, thing.co_names, thing.co_consts
    if isinstance(thing, nn.Module):
        weights = (each.cpu().flatten().view(torch.uint8) for each in thing.state_dict().values())
        digests = (hashlib.sha256(each.numpy()).digest() for each in weights)
        return *map(type, thing.modules()), *digests
    if isinstance(thing, partial):
        return thing.func, thing.args, *thing.keywords.items()
    if isinstance(thing, staticmethod | classmethod) or inspect.ismethod(thing):
        return [thing.__func__]
    if not (inspect.isfunction(thing) or inspect.isclass(thing)):
        return ()
    if thing.__module__ != "__main__" and "<" not in thing.__qualname__:
        return [thing.__qualname__]
    if inspect.isclass(thing):
        own = (item for item in vars(thing).items() if item[0][0] != "_" or callable(item[1]))
        return *thing.__bases__, *own
    names = [name for block in code_blocks(thing.__code__) for name in block.co_names]
    captured = inspect.getclosurevars(thing).nonlocals.values()
    return thing.__code__, thing.__defaults__, *captured, *map(thing.__globals__.get, names)


def code_blocks(block: CodeType) -> Iterator[CodeType]:
    yield block
    for constant in block.co_consts:
        if isinstance(constant, CodeType):
            yield from code_blocks(constant)
