"""Loading users' own code by its reference: `path/to/file.py:Name` or `module:Name`."""

import hashlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import AfterValidator

from fedpeel.errors import InputError, describe
from fedpeel.text import suggest

_REFERENCE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_][\w.<>#]*)")

live_objects: dict[str, Any] = {}
"""The objects given in Python, by reference. They may have no file, so workers get copies."""

loader: Callable[[str], Any] | None = None
"""A replacement for `load`. A site sets one that calls `resolve` only for code that it approved."""

_imported: dict[Path, tuple[bytes, ModuleType]] = {}
_importing: list[Path] = []
_copies: dict[Path, Path] = {}


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def references_in(values: Iterable[Any]) -> list[str]:
    """Return the references among settings' values and lists, without paths that look like one."""
    texts = [item for item in _items(values) if isinstance(item, str)]
    return [text for text in texts if is_reference(text) and not os.path.lexists(text)]


def _items(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list) else [value]


def one_of(*names: str) -> AfterValidator:
    """Return a validator for a setting that takes one of these names, or a user's function."""

    def check(given: str) -> str:
        if given in names:
            return given
        if not is_reference(given):
            raise InputError(
                f"there is no `{given}`. {suggest(given, names)}", code="settings.unknown-name"
            )
        if not callable(load(given)):
            raise InputError(f"`{given}` is not a function.", code="code.wrong-kind")
        return given

    return AfterValidator(check)


def is_importable(reference: str) -> bool:
    """Return whether another process could load the reference. A notebook's object cannot be."""
    home, name = reference.rsplit(":", 1)
    return "#" not in name and home != "__main__"


def is_at_hand(reference: str) -> bool:
    """Return whether this process can load the reference."""
    return reference in live_objects or is_importable(reference)


def reference_to(thing: Any) -> str:
    """Return the reference under which `load` finds a class, function or other object again."""
    module_name = getattr(thing, "__module__", type(thing).__module__) or "__main__"
    name = getattr(thing, "__qualname__", type(thing).__name__).replace("<lambda>", "lambda")
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    standalone = module_name == "__main__" or module_name.startswith("_fedpeel_user_")
    home = str(Path(file).resolve()) if standalone and file.endswith(".py") else module_name
    reference = f"{home}:{name}"
    if "<" in name or name == "lambda" or not hasattr(thing, "__qualname__"):
        # Closures, lambdas and partials can share a name without being the same thing.
        namesakes = [known for known in live_objects if known.startswith(f"{reference}#")]
        same = [known for known in namesakes if live_objects[known] is thing]
        reference = same[0] if same else f"{reference}#{len(namesakes)}"
    elif home.endswith(".py") and module_name != "__main__":
        return reference  # a worker can import it from the same file
    live_objects[reference] = thing
    return reference


def live_objects_in(values: Iterable[Any]) -> dict[str, Any]:
    """Return the live objects that are named among settings' values and lists."""
    return {name: live_objects[name] for name in map(str, _items(values)) if name in live_objects}


def load(reference: str) -> Any:
    """Return the object that a reference names, through a site's `loader` if there is one."""
    return (loader or resolve)(reference)


def resolve(reference: str) -> Any:
    """Return the object that a reference names, and import its module if necessary."""
    if reference in live_objects:
        return live_objects[reference]
    home, name = reference.rsplit(":", 1)
    if not is_importable(reference):
        raise InputError(
            f"`{reference}` was given as a Python object that cannot be imported. Give it again "
            "from Python, or define it at the top level of a file.",
            code="code.not-importable",
        )
    try:
        module = _import_file(Path(home)) if home.endswith(".py") else importlib.import_module(home)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Could not import {home}: {describe(error)}", code="code.import-failed"
        ) from None
    thing: Any = module
    for part in name.split("."):
        if not hasattr(thing, part):
            own = [key for key, value in vars(thing).items() if callable(value)]
            raise InputError(
                f"{home} has no `{part}`. {suggest(part, own)}", code="code.no-such-name"
            )
        thing = getattr(thing, part)
    return thing


def refuse_while_importing() -> None:
    """Raise if a user's file is being imported.

    Otherwise a script that starts a run would start another when its classes are loaded.
    """
    if _importing:
        raise InputError(
            f"{_importing[-1]} starts a run when it is imported. "
            'Put that call under `if __name__ == "__main__":`.',
            code="code.runs-on-import",
        )


@contextmanager
def substituted(copies: Mapping[str, Path]) -> Iterator[None]:
    """Within the block, import each copy in place of the file that it is listed under."""
    folders = [str(copy.parent) for copy in copies.values()]
    _copies.update({Path(file): copy for file, copy in copies.items()})
    sys.path[:0] = folders  # so that a copy can import the copies beside it
    try:
        yield
    finally:
        _copies.clear()
        sys.path[:] = [folder for folder in sys.path if folder not in folders]


def home_of(reference: str) -> ModuleType | None:
    """Return the module that defines the referenced object."""
    home = reference.rsplit(":", 1)[0]
    load(reference)
    if not home.endswith(".py"):
        return sys.modules.get(home)
    return _imported[Path(home)][1] if Path(home) in _imported else sys.modules["__main__"]


def forget_edited_files() -> None:
    """Make the next `load` import again the files that have changed.

    Call this only as a run starts. During a run, a file must stay as it was first imported.
    """
    for path, (source, _) in list(_imported.items()):
        if not path.is_file() or path.read_bytes() != source:
            del _imported[path]


def _import_file(path: Path) -> ModuleType:
    path = _copies.get(path, path)
    if path in _imported:
        return _imported[path][1]
    if not path.is_file():
        raise InputError(f"There is no file {path}.", code="code.no-such-file")
    source = path.read_bytes()
    module = ModuleType(f"_fedpeel_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import the files beside it
    _importing.append(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    finally:
        _importing.pop()
    _imported[path] = source, module
    return module
