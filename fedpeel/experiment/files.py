"""Reading an experiment file, of this format or an older one."""

import sys
from pathlib import Path

from fedpeel.config import sources
from fedpeel.config.sources import Flat, Locate
from fedpeel.data import DATASETS
from fedpeel.runs import migrate
from fedpeel.runs.folder import RunFolder


def gather(file: Path | None, changes: Flat, locate: Locate | None = None) -> Flat:
    """Return a file's settings with `changes` laid over them. Its paths are relative to it."""
    changes = sources.with_absolute_paths(changes, locate or sources.beside(Path()), DATASETS)
    if file is None:
        return changes
    table = sources.read_toml(file)
    if migrate.uses_first_reading(table):
        print(f"warning: {migrate.READING_NOTE}", file=sys.stderr)
    of_older_run = file.name == "experiment.toml" and RunFolder(file.parent).has_older_format()
    table = migrate.run_settings(table) if of_older_run else migrate.experiment_file(table)
    written = sources.flatten(table)
    base = sources.with_absolute_paths(written, sources.beside(file.parent), DATASETS)
    return sources.override(base, changes)
