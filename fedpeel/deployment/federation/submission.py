"""Turning the arguments of `fedpeel submit` into a Flower app's bundle and its run config."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
from flwr.cli.build import build_fab_from_files
from flwr.cli.utils import filter_paths_for_publish
from pydantic import Field

from fedpeel.config import Settings, code, sources
from fedpeel.config.sources import Flat
from fedpeel.data import DATASETS
from fedpeel.data.schema import Schema
from fedpeel.errors import InputError
from fedpeel.experiment import gather
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.store import as_bad_input
from fedpeel.strategies import STRATEGIES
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
# An experiment file that has all of these keys was written by a run.
_WRITTEN_BY_A_RUN = {"out", "engine", "timeout", "history", "client-dropout"}
# The keys that describe where a simulation ran, and so do not apply to the sites.
_LOCAL_KEYS = ("data", "data.holdout", "clients", "engine", "workers", "streams", "device", "out")


class SubmitOptions(Settings):
    resume: str | None = Field(None, examples=["NAME"])
    """The run to continue, by its folder's name at the server."""
    app: str = Field(".", examples=["DIR"])
    """The folder whose code and settings are sent. Default: the current one."""


@dataclass
class Submission:
    """The files and the run config that start one run."""

    files: dict[str, Path | bytes]
    """The bundle's files, by their path inside it."""
    declared: Flat
    """The run config that the app declares, with its defaults."""
    config: dict[str, str] = field(default_factory=dict)
    """The values that override those defaults."""
    settings: Flat = field(default_factory=dict)
    """The settings that the server will find in the files and the run config, to be signed."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, words: list[str], runs: Path) -> "Submission":
        """Return the submission that `words` describe. `runs` holds the server's run folders."""
        given = _settings(words)
        own = {key: value for key, value in given.items() if key in SubmitOptions.model_fields}
        options = SubmitOptions.from_table(own)
        given.pop("app", None)  # the server reads `resume`, but not this
        app = Path(options.app).resolve()
        submission = cls._from_folder(app)
        if options.resume:
            given.setdefault("experiment", "")
            run = _run_named(options.resume, runs)
            submission._add_code_of(run)
            submission.settings = gather(run.path / "experiment.toml", {})
        if name := given.get("experiment", submission.declared.get("experiment")):
            file = Path(name) if "experiment" in given and Path(name).exists() else app / name
            given["experiment"] = submission._add(file, app)
        if schema := given.get("data.schema"):  # its content, since the server may lack the file
            given["data.schema"] = Schema.of(schema).as_setting()
        if not options.resume and _needs_masks(submission._settings_with(given, app)):
            given["secure-aggregation"] = "true"
            submission.notes.append("The sites' sums leave only masked: secure-aggregation=true.")
        # Flower accepts only declared keys, so the others travel inside `set`.
        further = [f"{key}={given.pop(key)}" for key in [*given] if key not in submission.declared]
        if further:
            before = str(given.get("set", submission.declared.get("set", "")))
            given["set"] = f"{before} {shlex.join(further)}".strip()
        submission.config = given
        submission.settings = submission._settings_with(given, app)
        return submission

    def _settings_with(self, config: dict[str, str], app: Path) -> Flat:
        changes = sources.parse_run_config(self.declared | config)
        changes = sources.with_absolute_paths(changes, sources.beside(app), DATASETS)
        return sources.override(self.settings, changes)

    def bundle(self) -> bytes:
        try:
            return build_fab_from_files(self.files)[0]
        except ValueError as error:
            raise InputError(
                f"Flower cannot bundle the app: {error}", code="federation.bad-app"
            ) from None

    @classmethod
    def _from_folder(cls, app: Path) -> "Submission":
        """Take all of a Flower app, or the .py and .toml files at the top of another folder."""
        if not app.is_dir():
            raise InputError(f"app: there is no folder {app}.", code="federation.bad-app")
        project = sources.read_toml(app / _PROJECT) if (app / _PROJECT).exists() else {}
        if "app" in project.get("tool", {}).get("flwr", {}):
            files = filter_paths_for_publish(dict(_files_under(app)))
            # The filter has applied .gitignore, which must not drop the files added later.
            files[".gitignore"] = b""
        else:
            project = _PLAIN_APP
            files = {at.name: at for at in app.iterdir() if at.suffix in (".py", ".toml")}
            files[_PROJECT] = tomli_w.dumps(project).encode()
        return cls(files, project["tool"]["flwr"]["app"].get("config", {}))

    def _add(self, file: Path, app: Path) -> str:
        """Add an experiment file and the code that it names, and return its path in the bundle."""
        file = file.resolve()
        flat = gather(file, {})
        self.settings = dict(flat)
        if flat.keys() >= _WRITTEN_BY_A_RUN:
            flat = self._for_sites(flat)
        elif file.is_relative_to(app) and file.relative_to(app).as_posix() in self.files:
            return file.relative_to(app).as_posix()
        flat.pop("data", None)
        if schema := flat.get("data.schema"):
            flat["data.schema"] = Schema.of(schema).as_setting()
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
        """Return a simulated run's settings without its data, partition, machine and folder."""
        dealing = [
            key for key in flat if key.split(".")[0] == "partition" and key != "partition.seed"
        ]
        dropped = [key for key in (*_LOCAL_KEYS, *dealing) if key in flat]
        self.notes.append(f"The sites decide, in place of the file: {listed(dropped, 20)}.")
        flat = {key: value for key, value in flat.items() if key not in dropped}
        flat["analysis.studies"] = [
            study for study in flat.get("analysis.studies", ()) if study != "other-domains"
        ]
        if "data.folders" in flat:
            flat["data.folders"] = flat["data.folders"].removeprefix("site/")
        return flat

    def _add_code_of(self, run: RunFolder) -> None:
        """Add the run's stored copy of each code file that the app no longer has."""
        for file, copy in _copies_in(run).items():
            if app := next((at for at in file.parents if at.parent.name == "apps"), None):
                self.files.setdefault(file.relative_to(app).as_posix(), copy)


def _settings(words: list[str]) -> dict[str, str]:
    """Return the settings as text. One word may hold them all, as in `flwr run --run-config`."""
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
            raise InputError(
                f"`{word}` is not a setting: write key=value, as in rounds=3.",
                code="settings.not-key-value",
            )
        if key in settings:
            raise InputError(f"`{key}` is given twice: keep one.", code="settings.repeated-key")
        settings[key] = value
    return settings


def _run_named(name: str, runs: Path) -> RunFolder:
    """Return the folder of the run to resume. Its settings are needed, since they are signed."""
    for path in (runs / Path(name).name, Path(name)):
        if (path / "experiment.toml").is_file():
            return RunFolder(path)
    raise InputError(
        f"resume: there is no {runs / Path(name).name / 'experiment.toml'}. On another machine "
        "than the server, copy that file there.",
        code="run.not-a-run",
    )


def _files_under(app: Path) -> Iterator[tuple[str, Path]]:
    """Yield the app's files. Unlike Flower, skip virtual environments, which take seconds."""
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
    """Return the run's stored copies of its code, by each file's original path."""
    with as_bad_input():
        manifest = run.manifest()
    files = manifest.code if manifest else {}
    return {Path(file): run.code_copy(file, digest) for file, digest in files.items()}


def _code_of(file: Path, flat: Flat) -> dict[Path, Path]:
    """Return the code files that the settings name, and their neighbours.

    Each key is a path as the settings know it, and each value is the file to read. That is the
    run's stored copy if the experiment `file` lies in a run folder.
    """
    copies, found = _copies_in(RunFolder(file.parent)), dict[Path, Path]()
    settings = (flat[key] for key in flat if not key.startswith("data."))
    homes = [reference.rsplit(":", 1)[0] for reference in code.references_in(settings)]
    for named in (Path(home) for home in homes if home.endswith(".py")):
        if named in copies:
            found |= {at: copies[at] for at in copies if at.is_relative_to(named.parent)}
        elif named.is_file():
            found = {at: at for at in named.parent.glob("*.py")} | found
        else:
            raise InputError(
                f"{file} names {named}, and there is no such file.", code="code.no-such-file"
            )
    return found


def _needs_masks(settings: Flat) -> bool:
    """Return whether the strategy sends exact sums, and the settings leave their masks open."""
    strategy = STRATEGIES.entries.get(str(settings.get("strategy")))
    return bool(strategy and strategy.fits_from_sums) and "secure-aggregation" not in settings
