"""Fingerprints of a user's code, by which a run notices that the code has changed."""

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
from fedpeel.config.walker import names_in, walk

_LIBRARIES = ("fedpeel", "pandas", "torch", "torchvision", "transformers")
_IMPORT = re.compile(r"^[ \t]*(?:from\s+([\w.]+)\s+)?import\s+(\([^)]*|[\w., ]*)", re.M)


def of_file(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def of_files(references: Iterable[str]) -> dict[str, str]:
    """Return a digest for each file that the references name, and for its local imports."""
    files: set[Path] = set()
    for module in filter(None, map(code.home_of, references)):
        if root := _file_of(module):
            _collect(module, root.parent, files)
    return {str(file): of_file(file) for file in sorted(files)}


def of_objects(references: Iterable[str]) -> dict[str, str]:
    """Return a fingerprint for each reference that cannot be imported from a file.

    Those are a notebook's classes and functions, closures, lambdas, partials and networks. Stored
    runs hold these fingerprints, so an object's fingerprint must never change.
    """
    return {
        reference: _of_object(code.load(reference))
        for reference in references
        if not code.is_importable(reference)
    }


def changed(digests: dict[str, str]) -> Iterator[Path]:
    """Yield the files that are gone, or that no longer have these digests."""
    for name, digest in digests.items():
        if not Path(name).is_file() or of_file(Path(name)) != digest:
            yield Path(name)


def _collect(module: ModuleType, folder: Path, files: set[Path]) -> None:
    """Add the module's file to `files`, with the files under `folder` that it imports."""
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


def _of_object(thing: Any) -> str:
    found = walk(thing, _code_parts, revisits_tuples=False)
    facts = [each for each in found if isinstance(each, int | float | str | bytes | None)]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _code_parts(thing: Any) -> Iterable[Any]:
    """Return the code, constants and weights in an object.

    Lists, dicts and instances are left out: a run may change them, and must still resume.
    """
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
        return [thing.__qualname__]  # it can be imported
    if inspect.isclass(thing):
        members = [
            (name, value)
            for name, value in vars(thing).items()
            if not name.startswith("_") or callable(value)
        ]
        return *thing.__bases__, *members
    captured = inspect.getclosurevars(thing).nonlocals.values()
    named = map(thing.__globals__.get, names_in(thing.__code__))
    return thing.__code__, thing.__defaults__, *captured, *named
