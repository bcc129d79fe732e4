"""Reading an experiment file, of this format or an older one."""

import sys
from contextlib import suppress
from pathlib import Path

from fedpeel.config import sources
from fedpeel.config.sources import Flat, Locate
from fedpeel.data import DATASETS
from fedpeel.errors import InputError
from fedpeel.runs import migrate
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.store import as_bad_input
from fedpeel.strategies import STRATEGIES
from fedpeel.text import listed


def gather(file: Path | None, changes: Flat, locate: Locate | None = None) -> Flat:
    """Return a file's settings with `changes` laid over them. Its paths are relative to it."""
    changes = sources.with_absolute_paths(changes, locate or sources.beside(Path()), DATASETS)
    if file is None:
        return changes
    table = sources.read_toml(file)
    if migrate.uses_first_reading(table):
        print(f"warning: {migrate.READING_NOTE}", file=sys.stderr)
    if file.name == "experiment.toml":
        with as_bad_input():
            table = RunFolder(file.parent).migrated(table)
    else:
        table = migrate.experiment_file(table)
    written = sources.flatten(table)
    base = sources.with_absolute_paths(written, sources.beside(file.parent), DATASETS)
    if "dp.epsilon" in changes and "dp.epsilon" not in base:
        base.pop("analysis.every", None)  # it was chosen for a run without privacy
    if "rounds" in changes:  # the run is to have so many
        base.pop("min-progress", None)
    return sources.override(base, changes | _private_parts(base, changes))


def _private_parts(base: Flat, changes: Flat) -> Flat:
    """Return `strategy.private` for another strategy, with the parts that the file kept private.

    A file's other settings go with its strategy. These stay, or they would leave the clients.
    """
    old, new = base.get("strategy", "fedavg"), changes.get("strategy")
    if new in (None, old) or "strategy.private" in changes or "strategy.private" not in base:
        return {}
    given = base["strategy.private"]
    parts = [given] if isinstance(given, str) else list(given)
    if not (added := [part for part in parts if part not in _private_by_default(old)]):
        return {}
    if isinstance(new, list | tuple | sources.Sweep):
        raise InputError(
            f"The file keeps {listed(added)} private. Say what the other strategies are to keep: "
            f"strategy.private=[{','.join(added)}], or else remove that key from the file.",
            code="settings.conflict",
        )
    return {"strategy.private": list(dict.fromkeys([*_private_by_default(new), *added]))}


def _private_by_default(strategy: object) -> tuple[str, ...]:
    with suppress(ValueError):  # it is reported with the other settings
        return STRATEGIES.build({"name": strategy}).private
    return ()
