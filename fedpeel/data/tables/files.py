"""One table in a file, or several whose names say their split and site."""

import re
from pathlib import Path

from fedpeel.data.preparation import Preparation
from fedpeel.data.settings import SourceSettings
from fedpeel.data.source import Listing, Source, split_named, stamp_of
from fedpeel.data.tables import cells, formats
from fedpeel.data.tables.roles import expected_names, roles_in
from fedpeel.data.tables.samples import Part, listing_of
from fedpeel.errors import InputError

_SHARD = re.compile(r"(\d+-of-|(part|shard|chunk|batch|data)[-_ ]?)\d+.*|^\d+$", re.I)


def table_files(
    root: Path, files: list[Path], settings: SourceSettings, like: Preparation | None
) -> Source:
    return Source(lambda: _listing(root, files, settings, like), stamp_of(files))


def labels_images(file: Path, settings: SourceSettings) -> bool:
    """Whether a table among images lists them with their labels."""
    try:
        table = formats.open_table(file, expected_names(settings, None), settings.encoding)
        roles = roles_in(table, settings, None)
    except InputError:
        return False
    return bool(roles.image and roles.label)


def split_of(path: Path) -> str | None:
    words = reversed(re.findall("[A-Za-z]+", str(path)))
    return next(filter(None, map(split_named, words)), None)


def _listing(
    root: Path, files: list[Path], settings: SourceSettings, like: Preparation | None
) -> Listing:
    names = [file.relative_to(root) for file in files]
    splits = [split_of(name) if len(files) > 1 else None for name in names]
    if any(splits) and not all(splits):
        raise InputError(
            f"{files[splits.index(None)]} lacks a split in its name, unlike the other tables "
            "there. Make them alike, or move it away."
        )
    sites = _sites(names, splits)
    expected = expected_names(settings, like)
    parts = [
        Part(formats.open_table(file, expected, settings.encoding), split, site)
        for file, split, site in zip(files, splits, sites, strict=True)
    ]
    return listing_of(parts, settings, like)


def _sites(names: list[Path], splits: list[str | None]) -> list[str]:
    """What tells the files apart, other than their split and their number as a shard."""

    def site(part: str) -> str:
        rest = re.sub("[A-Za-z]+", lambda word: "" if split_named(word[0]) else word[0], part)
        return cells.written(_SHARD.sub("", rest.strip("-_ .")).strip("-_ ."))

    stems = [name.name[: name.name.lower().rindex(formats.suffix_of(name))] for name in names]
    levels = (
        ["-".join(filter(None, map(site, name.parent.parts))) for name in names],
        [site(stem) for stem in stems],
    )
    for sites in levels:
        training = {
            own for own, split in zip(sites, splits, strict=True) if split in (None, "train")
        }
        if all(sites) and len(training) > 1:
            return sites
    return [""] * len(names)
