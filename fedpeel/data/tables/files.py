"""Reads one file of a table, or several whose names give their split and site."""

from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from fedpeel.data import names
from fedpeel.data.preparation import Preparation
from fedpeel.data.request import SourceSettings
from fedpeel.data.source import Listing, Source, stamp_of
from fedpeel.data.tables import formats
from fedpeel.data.tables.roles import expected_names, renamed, roles_in
from fedpeel.data.tables.samples import Part, listing_of
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError


def table_files(
    root: Path, files: list[Path], settings: SourceSettings, like: Preparation | None
) -> Source:
    return Source(lambda: _listing(root, files, settings, like), stamp_of(files))


def has_roles(file: Path, settings: SourceSettings, wanted: Iterable[str]) -> bool:
    """Return whether a table has a column for each role, such as `image` and `label`."""
    try:
        table, *_ = formats.open_tables(file, expected_names(settings, None), settings)
        roles = roles_in(renamed(table, settings), settings, None)
    except InputError:
        return False
    return all(getattr(roles, role) for role in wanted)


def _listing(
    root: Path, files: list[Path], settings: SourceSettings, like: Preparation | None
) -> Listing:
    paths, tables = zip(*_named(root, files, settings, like), strict=True)
    splits = names.splits_of(paths, [table.name for table in tables])
    sites = names.without_years(names.sites_of(paths, splits), settings.years)
    listing = listing_of(list(map(Part, tables, splits, sites)), settings, like)
    own = roles_in(renamed(tables[0], settings), settings, like)
    noun = "sheet" if len(tables) > len(files) else "file"
    if not own.domain:
        listing.guesses += names.site_guesses(sites, splits, noun)
        listing.doubts += names.years_doubt(sites, settings.years)
    if not own.split:
        listing.guesses += names.split_guesses(splits, noun)
    return listing


def _named(
    root: Path, files: list[Path], settings: SourceSettings, like: Preparation | None
) -> Iterator[tuple[PurePath, Table]]:
    """Yield each table with the name that gives its site and split.

    A workbook of several sheets is named like a folder of files.
    """
    for file in files:
        stem = file.name[: file.name.lower().rindex(formats.suffix_of(file))]
        name = file.relative_to(root).parent / stem if len(files) > 1 else PurePath()
        tables = formats.open_tables(file, expected_names(settings, like), settings)
        yield from ((name / table.sheet if len(tables) > 1 else name, table) for table in tables)
