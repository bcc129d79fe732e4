"""Deleting what a site holds: decoded data that its files no longer have, and a run."""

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
    """Held while a message is answered."""
    private_folder(site.state)
    return FileLock(site.lock)


def drop_stale_cache(site: Site) -> None:
    """Once any file of the data has changed, every decoded copy goes."""
    data, mark = Path(site.needs("data").name), site.cache / "source"
    files = [data]
    with suppress(InputError, OSError):  # loading it says what is wrong, and only to the site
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
    """The site then refuses that run. Runs share the decoded data, which the others make anew."""
    if run not in runs_of(site) and not is_purged(site, run):
        raise InputError(f"The site has no run `{run}`. {suggest(run, runs_of(site))}")
    with locked(site):
        (private_folder(site.purged) / run).touch()
        for folder in (site.runs / run, site.cache / "data", site.code):
            _remove(folder)
        audit.append(site.log, audit.Entry(kind="purge", run=run))


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
