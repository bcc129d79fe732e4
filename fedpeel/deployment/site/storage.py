"""Deleting a site's stored data: decoded copies that are out of date, and purged runs."""

import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from fedpeel.client.context import RUN_NAME
from fedpeel.data.folders import files_under
from fedpeel.data.source import stamp_of
from fedpeel.deployment.site import audit
from fedpeel.deployment.site.approval import digest
from fedpeel.deployment.site.settings import Site
from fedpeel.errors import InputError
from fedpeel.permissions import private_folder
from fedpeel.text import suggest


def locked(site: Site) -> FileLock:
    """Return the lock on the site's state, which is held while a message is answered."""
    private_folder(site.state)
    return FileLock(site.lock)


def drop_stale_cache(site: Site) -> None:
    """Delete every decoded copy of the data if any of its files has changed."""
    data, mark = Path(site.needs("data").name), site.cache / "source"
    files = [data]
    with suppress(InputError, OSError):  # loading the data reports this, at the site only
        files = files_under(data)
    stamp = digest(ascii(stamp_of(files)).encode())
    if not mark.is_file() or mark.read_text() != stamp:
        _remove(site.cache / "data")
        private_folder(site.cache)
        mark.write_text(stamp)


def runs_of(site: Site) -> list[str]:
    return sorted(path.name for path in site.runs.glob("*") if path.is_dir())


def is_purged(site: Site, run: str) -> bool:
    return bool(RUN_NAME.fullmatch(run)) and (site.purged / run).exists()


def purge(site: Site, run: str) -> None:
    """Delete a run's files, and refuse that run from now on.

    All decoded data goes too, because runs share it. The other runs decode it again.
    """
    if run not in runs_of(site) and not is_purged(site, run):
        raise InputError(
            f"The site has no run `{run}`. {suggest(run, runs_of(site))}",
            code="site.no-such-record",
        )
    with locked(site):
        (private_folder(site.purged) / run).touch()
        for folder in (site.runs / run, site.cache / "data", site.code):
            _remove(folder)
        audit.append(site.log, audit.Entry(kind="purge", run=run))


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
