"""Finds the split and the site in the names of files, folders and sheets."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from fedpeel.data.source import split_named
from fedpeel.data.tables import cells
from fedpeel.errors import InputError
from fedpeel.text import counted, listed

_NUMBERED = r"(\d+-of-|(part|shard|chunk|batch|data)[-_ ]?)\d+"
_FROM_THE_NUMBER_ON = re.compile(rf"{_NUMBERED}.*|^\d+$", re.I)
_PERIOD = (
    r"\d+|[qh][1-4]|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(tember)?|oct(ober)?|nov(ember)?|dec(ember)?"
)
_THE_NUMBER_ALONE = re.compile(
    rf"{_NUMBERED}([-_. ]({_PERIOD})(?![^\W_]))*|^\d+$"
    r"|\b[0-9a-f]{8,}(-[0-9a-f]+)*|\b(snappy|gz|zstd|lz4)$",  # as Spark and Hugging Face add
    re.I,
)
_YEAR = re.compile(r"[-_ .]?(?<!\d)(19|20)\d\d(?!\d)[-_ .]?")


def split_of(path: PurePath) -> str | None:
    """Return the last split that a path names, or None."""
    words = reversed(re.findall("[A-Za-z]+", str(path)))
    return next(filter(None, map(split_named, words)), None)


def splits_of(names: Sequence[PurePath], spelled: Sequence[str]) -> list[str | None]:
    """Return the split in each name. Either all names have one or none does.

    `spelled` has the same names as messages should show them.
    """
    splits = [split_of(name) if len(names) > 1 else None for name in names]
    if any(splits) and not all(splits):
        raise InputError(
            f"{spelled[splits.index(None)]} lacks a split in its name, unlike the others there. "
            "Make them alike, or move it away.",
            code="data.layout",
        )
    return splits


def sites_of(names: Sequence[PurePath], splits: Sequence[str | None]) -> list[str]:
    """Return the site in each name, or empty strings if the names give no two sites.

    The names have no suffix. A site is what remains without the split and the shard number. Folders
    are tried before file names.
    """
    for shard in (_FROM_THE_NUMBER_ON, _THE_NUMBER_ALONE):
        by_folder = [
            "-".join(filter(None, (_site(folder, shard) for folder in name.parent.parts)))
            for name in names
        ]
        by_file = [_site(name.name, shard) for name in names]
        for sites in (by_folder, by_file):
            pairs = zip(sites, splits, strict=True)
            if all(sites) and len({own for own, split in pairs if split in (None, "train")}) > 1:
                return sites
    return [""] * len(names)


def _site(name: str, shard: re.Pattern[str]) -> str:
    rest = re.sub("[A-Za-z]+", lambda word: "" if split_named(word[0]) else word[0], name)
    return cells.written(shard.sub("", rest.strip("-_ .")).strip("-_ ."))


def site_guesses(sites: Sequence[str], splits: Sequence[str | None], noun: str) -> list[str]:
    """Return what to tell the user about the sites that the names of files or sheets gave."""
    if any(sites):
        return [f"sites: the {noun}s' names"]
    if len(splits) > len(set(splits)):
        return [f"sites: none, so {counted(len(sites), noun)} are joined"]
    return []


def split_guesses(splits: Sequence[str | None], noun: str) -> list[str]:
    """Return what to tell the user about the splits that the names of files or sheets gave."""
    return [f"split: the {noun}s' names"] if any(splits) else []


def without_years(sites: Sequence[str], choice: str | None) -> list[str]:
    """Return the sites' names, without their years if `data.years` says to join those."""
    return [_YEAR.sub("", name) or name for name in sites] if choice == "join" else list(sites)


def years_doubt(sites: Sequence[str], choice: str | None) -> list[InputError]:
    """Return a doubt if the names of some sites differ only in a year, and no setting decides."""
    by_site: dict[str, set[str]] = {}
    for name in sites:
        by_site.setdefault(_YEAR.sub("", name), set()).add(name)
    for site, own in by_site.items():
        if site and len(own) > 1 and not choice:
            message = (
                f"{listed(sorted(own), 3)} differ only in a year. If they are one site, set "
                "data.years=join. If each is a client, set data.years=apart."
            )
            return [InputError(message, code="data.ambiguous")]
    return []
