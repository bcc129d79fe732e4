"""The split and the site that the names of files, folders and sheets stand for."""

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
    words = reversed(re.findall("[A-Za-z]+", str(path)))
    return next(filter(None, map(split_named, words)), None)


def splits_of(names: Sequence[PurePath], spelled: Sequence[str]) -> list[str | None]:
    splits = [split_of(name) if len(names) > 1 else None for name in names]
    if any(splits) and not all(splits):
        raise InputError(
            f"{spelled[splits.index(None)]} lacks a split in its name, unlike the others there. "
            "Make them alike, or move it away."
        )
    return splits


def sites_of(names: Sequence[PurePath], splits: Sequence[str | None]) -> list[str]:
    """What tells names without a suffix apart, other than a split and a number as a shard."""
    for shard in (_FROM_THE_NUMBER_ON, _THE_NUMBER_ALONE):
        levels = (
            [
                "-".join(filter(None, (_site(at, shard) for at in own.parent.parts)))
                for own in names
            ],
            [_site(name.name, shard) for name in names],
        )
        for sites in levels:
            pairs = zip(sites, splits, strict=True)
            if all(sites) and len({own for own, split in pairs if split in (None, "train")}) > 1:
                return sites
    return [""] * len(names)


def _site(name: str, shard: re.Pattern[str]) -> str:
    rest = re.sub("[A-Za-z]+", lambda word: "" if split_named(word[0]) else word[0], name)
    return cells.written(shard.sub("", rest.strip("-_ .")).strip("-_ ."))


def guesses(sites: Sequence[str], splits: Sequence[str | None], noun: str) -> list[str]:
    """What was made of the names of these files or sheets."""
    joined = len(splits) > len(set(splits))
    return [
        *[f"sites: the {noun}s' names"] * any(sites),
        *[f"sites: none, so {counted(len(sites), noun)} are joined"] * (joined and not any(sites)),
        *[f"split: the {noun}s' names"] * any(splits),
    ]


def years_note(sites: Sequence[str]) -> list[str]:
    by_site: dict[str, set[str]] = {}
    for name in sites:
        by_site.setdefault(_YEAR.sub("", name), set()).add(name)
    return [
        f"{listed(sorted(own), 3)} differ only in a year, and each is a client. If they are one "
        "site, give each site a folder."
        for site, own in by_site.items()
        if site and len(own) > 1
    ][:1]
