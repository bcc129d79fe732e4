"""Deciding which of a run's code may run at the site.

The app's bundle is read as an archive, and only approved files are unpacked for import. The app's
ClientApp and its copy of fedpeel are never imported: the site's installed fedpeel answers instead.
"""

import hashlib
import importlib.util
import inspect
import io
import re
import sys
import tomllib
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from fedpeel.config import code
from fedpeel.deployment.roster import Roster
from fedpeel.deployment.signing import SIGNATURE, Signature, verified
from fedpeel.deployment.site.policy import Policy
from fedpeel.errors import RefusedError
from fedpeel.runs.files import write_whole
from fedpeel.text import listed
from fedpeel.transport import flower

_CLIENT_APP = "fedpeel.client_app:app"
_PROJECT = "pyproject.toml"
_MOST_BYTES = 2**27  # unpacked


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@cache
def installed_files() -> dict[str, str]:
    """Return the SHA-256 of each file of the installed fedpeel, by its path in a bundle."""
    package = Path(__file__).parents[2]
    files = sorted(file for file in package.rglob("*") if file.suffix in (".py", ".toml"))
    return {
        file.relative_to(package.parent).as_posix(): digest(file.read_bytes()) for file in files
    }


def installed_digest() -> str:
    """Return one SHA-256 for all files of the installed fedpeel."""
    return digest(ascii(installed_files()).encode())


class Bundle:
    """The files of a run's app, held in memory and checked against the site's policy."""

    def __init__(self, content: bytes, policy: Policy, folder: Path) -> None:
        self._policy, self._folder = policy, folder
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(each.file_size for each in archive.infolist()) > _MOST_BYTES:
                raise RefusedError(
                    "The app is too large to be unpacked. Send fewer files.", code="site.bad-app"
                )
            self._files = {name: archive.read(name) for name in archive.namelist()}
        for name in map(PurePosixPath, self._files):
            if name.is_absolute() or ".." in name.parts or re.search(r"[\\:]", str(name)):
                raise RefusedError(
                    f"The app has a file outside its folder: {name}.", code="site.bad-app"
                )
        self._digests = {name: digest(content) for name, content in self._files.items()}

    def signed_by(self, roster: Roster) -> tuple[str, Signature]:
        """Return the operator who has signed these very files, and the signature."""
        return verified(self._files.get(SIGNATURE, b""), self._digests, roster)

    def check_app(self) -> None:
        """Refuse an app that names another ClientApp, or brings another release of fedpeel."""
        project = tomllib.loads(self._files[_PROJECT].decode())
        named = project["tool"]["flwr"]["app"]["components"].get("clientapp")
        if named != _CLIENT_APP:
            raise RefusedError(
                f"The site runs no ClientApp but {_CLIENT_APP}, and {self._named(_PROJECT)} "
                f"names {named}.",
                code="site.bad-app",
            )
        for name in filter(_is_fedpeels, self._digests):
            if installed_files().get(name) != self._digests[name]:
                raise RefusedError(
                    f"The app's {self._named(name)} is not that of the fedpeel installed at the "
                    "site. Give both the same release, or submit an app that brings none.",
                    code="site.bad-app",
                )

    def digests_of(self, files: Iterable[str]) -> dict[str, str]:
        """Return the SHA-256 of each of the server's `files` that is in the app."""
        names = (file.removeprefix(f"{flower.BUNDLE}/") for file in files)
        return {name: self._digests[name] for name in names if name in self._digests}

    def check_files(self, names: Iterable[str]) -> None:
        """Refuse files that are not approved, and keep a text copy of each for review."""
        refused = [name for name in names if not self._policy.approves_file(self._digests[name])]
        for name in refused:
            copy = self._folder / "refused" / f"{self._digests[name]}.txt"
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_whole(copy, self._files[name])
        if refused:
            raise RefusedError(
                f"The site has not approved {listed(map(self._named, refused), 20)}. It approves a "
                "file by adding that hash to `files` in its policy.toml.",
                code="site.unapproved-code",
            )

    def approved(self) -> dict[str, str]:
        """Return the SHA-256 of each of the app's files that the policy approves."""
        return {
            name: own
            for name, own in self._digests.items()
            if self._policy.approves_file(own)
            and not _is_fedpeels(name)
            and name[-1] != "/"
            and name != SIGNATURE
        }

    @contextmanager
    def importable(self, own: str) -> Iterator[None]:
        """Within the block, let only approved files and references be loaded.

        `own` is the site's own `data` setting, which may be a reference and needs no approval.
        """
        approved = self.approved()
        home = self._folder / "apps" / digest(ascii(approved).encode())[:16]
        contents = {name: self._files[name] for name in approved} | {_PROJECT: b""}
        for name, content in contents.items():
            if not (home / name).is_file() or (home / name).read_bytes() != content:
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                write_whole(home / name, content)

        def load(reference: str) -> Any:
            if reference == own or self._policy.approves_reference(reference):
                return code.resolve(reference)
            return self._from_approved_file(reference, home)

        before = sys.path[:]
        # The app comes last, so that no file can stand in for an installed module.
        sys.path[:] = [*(at for at in before if not flower.is_bundle(Path(at))), str(home)]
        code.loader = load
        try:
            yield
        finally:
            sys.path[:], code.loader = before, None

    def _from_approved_file(self, reference: str, home: Path) -> Any:
        """Return what `reference` names, if an approved file defines it.

        A name that the file merely imports is not approved with it, since it could be `os.system`.
        """
        place, name = reference.rsplit(":", 1)
        if place.endswith(".py"):
            file, inside = Path(place).resolve(), place.removeprefix(f"{home}/")
        else:
            found = importlib.util.find_spec(place.partition(".")[0])  # which imports nothing
            paths = [found.origin, *(found.submodule_search_locations or ())] if found else []
            file, inside = Path(next(filter(None, paths), "")), f"{place.replace('.', '/')}.py"
        self.check_files(self.digests_of([inside]))
        if file.is_relative_to(home):
            thing = code.resolve(reference)
            is_definition = inspect.isclass(thing) or inspect.isroutine(thing)
            made_there = "." not in name and not is_definition
            module = getattr(thing, "__module__", None) or ""
            source = Path(getattr(sys.modules.get(module), "__file__", None) or "")
            if made_there or source.is_relative_to(home):
                return thing
            reference = f"{module}:{getattr(thing, '__qualname__', name)}"
            if self._policy.approves_reference(reference):
                return thing
        raise RefusedError(
            f"The site has not approved `{reference}`, which is in no file of the app. It approves "
            "installed code by adding that text to `references` in its policy.toml.",
            code="site.unapproved-code",
        )

    def _named(self, name: str) -> str:
        return f"{name} (SHA-256 {self._digests[name]})"


def _is_fedpeels(name: str) -> bool:
    return name.startswith("fedpeel/")
