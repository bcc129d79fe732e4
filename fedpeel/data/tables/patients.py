"""Finds the column that says which rows belong to one patient, where `data.group` is not set."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from fedpeel.data.settings import DataSettings
from fedpeel.data.tables import cells
from fedpeel.data.tables.roles import Roles, words_of
from fedpeel.data.tables.table import Table
from fedpeel.text import natural_order

_NUMBER = " ?(id|no|nr|nbr|num|number|key)"
_WHO = "patient|subject|participant|person|individual|user|customer|speaker|writer|animal"
PERSON = re.compile(rf"(.+ )?({_WHO}|pt|pat|subj){_NUMBER}|{_WHO}|mrn|pid|u?subjid")
_RECORD = re.compile(rf"(record|case|study){_NUMBER}|id")
"""Names that may as well number the rows, from 1 in each file."""
_FEWEST = 10


def find(
    roles: Mapping[Table, Roles],
    settings: DataSettings,
    sites: Sequence[str],
    splits: Sequence[str],
) -> tuple[str, list[str]] | None:
    """Return the first column of IDs in which some repeat, and each row's group under it."""
    first = next(iter(roles))
    taken = {
        cells.key(name) for name in (*(settings.features or ()), *(settings.categorical or ()))
    }
    for own in roles.values():
        taken |= {*own.labels, *own.text, *filter(None, (own.domain, own.split, own.image))}
    for pattern in (PERSON, _RECORD):
        for name in first.columns:
            is_free = name not in taken and all(name in table.columns for table in roles)
            if is_free and pattern.fullmatch(" ".join(words_of(first.spelled(name)))):
                groups = _groups(list(roles), name, pattern is PERSON, sites, splits)
                if _FEWEST <= len(set(groups)) < len(groups):
                    return name, groups
    return None


def _groups(
    tables: list[Table], column: str, is_person: bool, sites: Sequence[str], splits: Sequence[str]
) -> list[str]:
    ids = [
        name
        for table in tables
        for chunk in table.chunks([column])
        for name in chunk.cells[column].map(cells.label)
    ]
    scopes: Sequence[str] = [""] * len(ids)
    if not is_person:
        scopes = [f"{site}/{split}" for site, split in zip(sites, splits, strict=True)]
    elif len(set(splits)) > 1 and _each_site_counts_anew(ids, sites):
        scopes = sites  # or else a site's test patients would take others out of training
    rows = enumerate(zip(scopes, ids, strict=True))
    return [f"{scope}/{name}" if name else f"row {at}" for at, (scope, name) in rows]


def _each_site_counts_anew(ids: Sequence[str | None], sites: Sequence[str]) -> bool:
    lowest: dict[str, str] = {}
    for site, name in set(zip(sites, ids, strict=True)):
        if name:
            lowest[site] = min(lowest.get(site, name), name, key=natural_order)
    return max(Counter(lowest.values()).values(), default=0) > 1
