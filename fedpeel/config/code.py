"""Users' own code, named as `path/to/file.py:Name` or `module:Name`."""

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
"""Classes and functions given in Python. They may have no file, so workers get a copy of these."""

loader: Callable[[str], Any] | None = None
"""A site's, which takes the place of `load`, and calls `resolve` only for what it has approved."""

_imported: dict[Path, tuple[bytes, ModuleType]] = {}
_importing: list[Path] = []
_copies: dict[Path, Path] = {}


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def references_in(values: Iterable[Any]) -> list[str]:
    """Among settings, by themselves or in a list. A file's name may look like one."""
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    texts = [item for item in items if isinstance(item, str)]
    return [text for text in texts if is_reference(text) and not os.path.lexists(text)]


def one_of(*names: str) -> AfterValidator:
    """For a setting that is one of these names, or a user's function."""

    def check(given: str) -> str:
        if given not in names and not is_reference(given):
            raise ValueError(f"there is no `{given}`. {suggest(given, names)}")
        if given not in names and not callable(load(given)):
            raise ValueError(f"`{given}` is not a function.")
        return given

    return AfterValidator(check)


def is_importable(reference: str) -> bool:
    home, name = reference.rsplit(":", 1)
    return "#" not in name and home != "__main__"


def is_at_hand(reference: str) -> bool:
    return reference in live_objects or is_importable(reference)


def reference_to(thing: Any) -> str:
    """The text under which `load` finds a class, a function or another object again."""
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
        return reference  # loaded from its file, where a worker finds it too
    live_objects[reference] = thing
    return reference


def live_objects_in(values: Iterable[Any]) -> dict[str, Any]:
    """Those that these settings name, by themselves or in a list."""
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return {name: live_objects[name] for name in map(str, items) if name in live_objects}


def load(reference: str) -> Any:
    return (loader or resolve)(reference)


def resolve(reference: str) -> Any:
    if reference in live_objects:
        return live_objects[reference]
    home, name = reference.rsplit(":", 1)
    if not is_importable(reference):
        raise InputError(
            f"`{reference}` was given as a Python object that cannot be imported. Give it again "
            "from Python, or define it at the top level of a file."
        )
    try:
        module = _import_file(Path(home)) if home.endswith(".py") else importlib.import_module(home)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Could not import {home}: {describe(error)}") from None
    thing: Any = module
    for part in name.split("."):
        if not hasattr(thing, part):
            own = [key for key, value in vars(thing).items() if callable(value)]
            raise InputError(f"{home} has no `{part}`. {suggest(part, own)}")
        thing = getattr(thing, part)
    return thing


def refuse_while_importing() -> None:
    """Stop a script that starts a run from starting another when its classes are imported."""
    if _importing:
        raise InputError(
            f"{_importing[-1]} starts a run when it is imported. "
            'Put that call under `if __name__ == "__main__":`.'
        )


@contextmanager
def substituted(copies: Mapping[str, Path]) -> Iterator[None]:
    """Import these copies in place of the files that they are listed under."""
    folders = [str(copy.parent) for copy in copies.values()]
    _copies.update({Path(file): copy for file, copy in copies.items()})
    sys.path[:0] = folders  # for the modules that they import by name
    try:
        yield
    finally:
        _copies.clear()
        sys.path[:] = [folder for folder in sys.path if folder not in folders]


def home_of(reference: str) -> ModuleType | None:
    """The module in which the thing is written."""
    home = reference.rsplit(":", 1)[0]
    load(reference)
    if not home.endswith(".py"):
        return sys.modules.get(home)
    return _imported[Path(home)][1] if Path(home) in _imported else sys.modules["__main__"]


def forget_edited_files() -> None:
    """Only for the start of a run: during one, a file stays as it was first imported."""
    for path, (source, _) in list(_imported.items()):
        if not path.is_file() or path.read_bytes() != source:
            del _imported[path]


def _import_file(path: Path) -> ModuleType:
    path = _copies.get(path, path)
    if path in _imported:
        return _imported[path][1]
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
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
