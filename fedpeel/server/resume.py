"""What may differ between a run and its continuation, and what is refused."""

from pathlib import Path

from fedpeel.config import code, fingerprints, sources
from fedpeel.config.sources import Flat, Locate
from fedpeel.errors import InputError
from fedpeel.experiment import Experiment, gather
from fedpeel.runs import FORMAT, migrate
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest
from fedpeel.runs.store import as_bad_input
from fedpeel.server.plan import Plan
from fedpeel.transport import flower

PRACTICAL = {
    *("timeout", "min-clients", "engine", "workers", "callbacks"),
    *("streams", "graphs", "deterministic"),
}
"""Keys that alter no round that succeeds, beyond a GPU's rounding."""
# A run may also end at another time. And its data may move, since the content is compared.
_FREE = PRACTICAL | {"rounds", "patience", "min-progress", "out", "data", "partition.file"}
_FREE |= {"sites", "join"}


def experiment_to_resume(path: Path, changes: Flat, locate: Locate | None = None) -> Experiment:
    """Return the run's settings with `changes`, unless those would alter its result."""
    folder = RunFolder(path)
    if not (path / "experiment.toml").is_file():
        raise InputError(
            f"{path} is not a run folder: it has no experiment.toml.", code="run.not-a-run"
        )
    if "out" in changes:
        raise InputError(
            f"A run continues in its own folder. {_instead(folder)}", code="resume.settings-changed"
        )
    with as_bad_input():
        manifest = folder.manifest()
    if manifest is not None:
        _check_code(folder, manifest)
        _check_resumable(folder, manifest)
    flat = gather(path / "experiment.toml", changes, locate) | {"out": str(path)}
    experiment = Experiment.from_flat(flat)
    if manifest is not None:
        _check_settings(folder, manifest, experiment, flat)
    return experiment


def check_place(folder: RunFolder, deployed: bool) -> None:
    manifest = folder.manifest()
    if manifest is not None and bool(manifest.at_sites) != deployed:
        where = "with `flwr run` on its sites" if manifest.at_sites else "in simulation"
        raise InputError(
            f"A run goes on where it began: resume this one {where}.", code="resume.wrong-place"
        )


def in_current_format(folder: RunFolder, manifest: Manifest) -> Manifest:
    """Return the manifest that a resume commits, after storing what the migration has changed."""
    if manifest.format == FORMAT:
        return manifest
    confusion = folder.server.save(migrate.confusion(folder.server.load(manifest.confusion)))
    return manifest.model_copy(update={"format": FORMAT, "confusion": confusion})


def check_continuation(folder: RunFolder, manifest: Manifest, plan: Plan) -> None:
    """Refuse a resume whose settings, code or data differ. The folder has to be locked."""
    _check_resumable(folder, manifest)
    _check_settings(folder, manifest, plan.experiment, {})
    for name, digest in manifest.objects.items():
        if plan.objects.get(name) != digest:
            raise InputError(
                f"{name} has changed since the run began. Undo that. {_instead(folder)}",
                code="resume.code-changed",
            )
    if manifest.at_sites:
        if not manifest.problem.clients.keys() <= {each.name for each in plan.population.clients}:
            raise InputError(
                f"A site has joined the run in {folder.path} meanwhile. Submit again.",
                code="resume.sites-changed",
            )
    elif plan.population.shares != manifest.data:
        raise InputError(
            f"The data in {plan.experiment.data.name}, or its partition, has changed since the run "
            "began, or an earlier release misread it. A run never goes on with other samples. "
            f"Restore the data. {_instead(folder)}",
            code="resume.data-changed",
        )
    with as_bad_input():
        folder.verify(manifest)


def _check_resumable(folder: RunFolder, manifest: Manifest) -> None:
    if manifest.unresumable:
        raise InputError(
            f"This run cannot be resumed: {manifest.unresumable}. Repeat it. {_instead(folder)}",
            code="resume.impossible",
        )


def _check_settings(
    folder: RunFolder, manifest: Manifest, experiment: Experiment, given: Flat
) -> None:
    before, now = sources.flatten(manifest.settings), sources.flatten(experiment.as_table())
    if manifest.format < FORMAT:  # a user's subclass of a method inherits keys that were not saved
        before = {key: now[key] for key in now if _is_inherited(key, now, given)} | before
    defaults = sources.flatten(Experiment().as_table())  # for keys that came after the run began
    before = {key: defaults[key] for key in defaults if key in now} | before
    # What the user named comes first: it is the cause of any other difference.
    free = _FREE | ({"clients"} if manifest.at_sites else set())  # sites may join
    for key in sorted((before | now).keys() - free, key=lambda k: (k not in given, k)):
        if before.get(key) != now.get(key):
            raise InputError(
                f"`{key}` was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}, "
                f"which would alter the result. Set it back. {_instead(folder)}",
                code="resume.settings-changed",
            )
    if experiment.rounds < manifest.last.round:
        raise InputError(
            f"rounds={experiment.rounds}, but the run has already done {manifest.last.round}. "
            "`rounds` is the total: give a higher one.",
            code="resume.too-few-rounds",
        )


def _is_inherited(key: str, now: Flat, given: Flat) -> bool:
    """Return whether the key is a default of one of the user's own classes."""
    return code.is_reference(str(now.get(key.partition(".")[0]))) and key not in given


def _check_code(folder: RunFolder, manifest: Manifest) -> None:
    """Refuse source files that have changed, before any of them is imported."""
    for name, digest in manifest.code.items():
        for file in fingerprints.changed(
            {name: digest, str(_as_submitted_now(Path(name))): digest}
        ):
            problem = "has changed since the run began" if file.is_file() else "is gone"
            raise InputError(
                f"{file} {problem}. The run's copy of it is {folder.code_copy(name, digest)}: "
                f"put that back. {_instead(folder)}",
                code="resume.code-changed",
            )


def _as_submitted_now(file: Path) -> Path:
    """Return the file's path in the newly submitted app, which Flower unpacks elsewhere."""
    old, new = next(filter(flower.is_bundle, file.parents), None), flower.bundle_folder()
    return new / file.relative_to(old) if old and new else file


def _instead(folder: RunFolder) -> str:
    return f"Or start a new run from this one's models, with init={folder.path}"
