"""From the words of `fedpeel submit` to an app's bundle and its run config."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
from flwr.cli.build import build_fab_from_files
from flwr.cli.utils import filter_paths_for_publish

from fedpeel.config import code, sources
from fedpeel.config.sources import Flat
from fedpeel.errors import InputError
from fedpeel.experiment import gather
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.store import as_bad_input
from fedpeel.text import listed

_PROJECT, _EXTRA = "pyproject.toml", "submitted"
_PLAIN_APP = {
    "project": {"name": "experiment", "version": "0.1.0", "dependencies": []},
    "tool": {
        "flwr": {
            "app": {
                "publisher": "local",
                "components": {
                    "serverapp": "fedpeel.server_app:app",
                    "clientapp": "fedpeel.client_app:app",
                },
                "config": {"experiment": "", "set": "", "resume": ""},
            }
        }
    },
}
_WRITTEN_BY_A_RUN = {"out", "engine", "timeout", "history", "client-dropout"}
_OF_ITS_PLACE = ("data", "data.holdout", "clients", "engine", "workers", "streams", "device", "out")


@dataclass
class Submission:
    files: dict[str, Path | bytes]
    declared: Flat
    """The app's run config."""
    config: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, words: list[str], runs: Path) -> "Submission":
        """`runs` is where the server's run folders can be read."""
        given = _settings(words)
        app = Path(given.pop("app", ".")).resolve()
        submission = cls._from_folder(app)
        if given.get("resume"):
            given.setdefault("experiment", "")
            submission._add_code_of(RunFolder(runs / Path(given["resume"]).name))
        if given.get("experiment"):
            file = Path(given["experiment"])
            given["experiment"] = submission._add(file if file.exists() else app / file, app)
        further = [f"{key}={given.pop(key)}" for key in [*given] if key not in submission.declared]
        if further:
            before = str(given.get("set", submission.declared.get("set", "")))
            given["set"] = f"{before} {shlex.join(further)}".strip()
        submission.config = given
        return submission

    def bundle(self) -> bytes:
        try:
            return build_fab_from_files(self.files)[0]
        except ValueError as error:
            raise InputError(f"Flower cannot bundle the app: {error}") from None

    @classmethod
    def _from_folder(cls, app: Path) -> "Submission":
        """A Flower app goes whole. Of any other folder, only the code and settings at its top."""
        if not app.is_dir():
            raise InputError(f"app: there is no folder {app}.")
        project = sources.read_toml(app / _PROJECT) if (app / _PROJECT).exists() else {}
        if "app" in project.get("tool", {}).get("flwr", {}):
            files = filter_paths_for_publish(dict(_files_under(app)))
            files |= {".gitignore": b""}  # it has been applied, and is not to drop what is added
        else:
            project = _PLAIN_APP
            files = {at.name: at for at in app.iterdir() if at.suffix in (".py", ".toml")}
            files[_PROJECT] = tomli_w.dumps(project).encode()
        return cls(files, project["tool"]["flwr"]["app"].get("config", {}))

    def _add(self, file: Path, app: Path) -> str:
        """An experiment's file, with the code that it names. Returns its place in the bundle."""
        file = file.resolve()
        flat = gather(file, {})
        if flat.keys() >= _WRITTEN_BY_A_RUN:
            flat = self._for_sites(flat)
        elif file.is_relative_to(app) and file.relative_to(app).as_posix() in self.files:
            return file.relative_to(app).as_posix()
        flat.pop("data", None)
        own = _code_of(file, flat)
        top = Path(os.path.commonpath([at.parent for at in own])) if own else file.parent
        self.files |= {f"{_EXTRA}/{at.relative_to(top).as_posix()}": own[at] for at in own}

        def moved(value: Any) -> Any:
            if isinstance(value, list):
                return [moved(item) for item in value]
            is_file = code.references_in([value]) and Path(value.rsplit(":", 1)[0]) in own
            return value.removeprefix(f"{top}{os.sep}") if is_file else value

        table = sources.nest({key: moved(value) for key, value in flat.items()})
        self.files[f"{_EXTRA}/experiment.toml"] = tomli_w.dumps(table).encode()
        return f"{_EXTRA}/experiment.toml"

    def _for_sites(self, flat: Flat) -> Flat:
        """A run writes down its data, how that was dealt out, its machine and its folder."""
        dealing = [
            key for key in flat if key.split(".")[0] == "partition" and key != "partition.seed"
        ]
        dropped = [key for key in (*_OF_ITS_PLACE, *dealing) if key in flat]
        self.notes.append(f"The sites decide, in place of the file: {listed(dropped, 20)}.")
        flat = {key: value for key, value in flat.items() if key not in dropped}
        flat["analysis.studies"] = [
            study for study in flat.get("analysis.studies", ()) if study != "other-domains"
        ]
        if "data.folders" in flat:
            flat["data.folders"] = flat["data.folders"].removeprefix("site/")
        return flat

    def _add_code_of(self, run: RunFolder) -> None:
        """What the run was submitted with, where the app now has no such file."""
        for file, copy in _copies_in(run).items():
            if app := next((at for at in file.parents if at.parent.name == "apps"), None):
                self.files.setdefault(file.relative_to(app).as_posix(), copy)


def _settings(words: list[str]) -> dict[str, str]:
    """One word may hold them all, as in `flwr run`'s --run-config."""
    try:
        parts = shlex.split(words[0]) if len(words) == 1 else []
    except ValueError:
        parts = []
    words = parts if parts and all("=" in part for part in parts) else words
    if words and ("=" not in words[0] or Path(words[0][:255]).is_file()):
        words = [f"experiment={words[0]}", *words[1:]]
    settings = dict[str, str]()
    for word in words:
        key, equals, value = word.partition("=")
        if not (key and equals) or key.startswith("-"):
            raise InputError(f"`{word}` is not a setting: write key=value, as in rounds=3.")
        if key in settings:
            raise InputError(f"`{key}` is given twice: keep one.")
        settings[key] = value
    return settings


def _files_under(app: Path) -> Iterator[tuple[str, Path]]:
    """Flower would go through a virtual environment too, which takes seconds."""
    for folder, subfolders, names in os.walk(app):
        here = Path(folder)
        subfolders[:] = [
            name
            for name in subfolders
            if name != ".git" and not os.path.lexists(here / name / "pyvenv.cfg")
        ]
        files = (here / name for name in names)
        yield from ((at.relative_to(app).as_posix(), at) for at in files if not at.is_symlink())


def _copies_in(run: RunFolder) -> dict[Path, Path]:
    with as_bad_input():
        manifest = run.manifest()
    files = manifest.code if manifest else {}
    return {Path(file): run.code_copy(file, digest) for file, digest in files.items()}


def _code_of(file: Path, flat: Flat) -> dict[Path, Path]:
    """By the path that the settings know: a run's own copy, or else the file and its neighbours."""
    copies, found = _copies_in(RunFolder(file.parent)), dict[Path, Path]()
    settings = (flat[key] for key in flat if not key.startswith("data."))
    homes = [reference.rsplit(":", 1)[0] for reference in code.references_in(settings)]
    for named in (Path(home) for home in homes if home.endswith(".py")):
        if named in copies:
            found |= {at: copies[at] for at in copies if at.is_relative_to(named.parent)}
        elif named.is_file():
            found = {at: at for at in named.parent.glob("*.py")} | found
        else:
            raise InputError(f"{file} names {named}, and there is no such file.")
    return found
