"""Detects and joins labels that sites write in different ways, such as 0/1 and no/yes."""

from collections.abc import Collection, Mapping, Sequence

from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Listing
from fedpeel.errors import InputError
from fedpeel.text import listed, natural_order, suggest

_YES_AND_NO = [
    {"0", "1"},
    {"no", "yes"},
    {"n", "y"},
    {"false", "true"},
    {"negative", "positive"},
    {"neg", "pos"},
]
_CURE = "data.recode=[OLD:NEW,SITE/OLD:NEW]. If they are different classes, set data.classes=all."


def recode(listing: Listing, settings: DataSettings, part: bool) -> None:
    """Rename the listing's labels as `data.recode` says.

    Data that is only a `part` of the whole need not have every label that the setting names.
    """
    new = dict(pair.rsplit(":", 1) for pair in settings.recode or ())
    if not new:
        return
    pairs = list(zip(listing.domains or [""] * len(listing.labels), listing.labels, strict=True))
    names = {
        (site, label): new.get(f"{site}/{label}", new.get(label or "", label))
        for site, label in set(pairs)
    }
    known = {label for _, label in names if label}
    known |= {f"{site}/{label}" for site, label in names if site and label}
    unknown = sorted(new.keys() - known)
    if unknown and not part:
        advice = suggest(unknown[0], sorted(known))
        raise InputError(
            f"data.recode: {settings.name} has no class `{unknown[0]}`. {advice}",
            code="data.no-such-class",
        )
    listing.labels, listing.classes = [names[pair] for pair in pairs], None


def by_site(listing: Listing) -> dict[str, set[str]]:
    """Return the labels that occur at each site."""
    found: dict[str, set[str]] = {}
    for site, label in set(zip(listing.domains or (), listing.labels, strict=False)):
        found.setdefault(site, set()).update(filter(None, [label]))
    return found or {"": set(filter(None, listing.labels))}


def notes_on(sites: Mapping[str, Collection[str]]) -> list[str]:
    """Return a note if the sites' classes look like different codes for the same labels."""
    first: dict[frozenset[str], str] = {}
    for site in sorted(sites, key=natural_order):
        first.setdefault(frozenset(sites[site]), site)
    kinds = [own for own in first if len(own) > 1]
    if apart := _apart(kinds) or _shifted(kinds):
        has = " and ".join(f"{first[own]} has {_spelled(own)}" for own in apart)
        return [f"The sites may code the label differently: {has}. Join classes with {_CURE}"]
    every = frozenset().union(*first)
    lowered = set(map(str.lower, every))
    if lowered <= set().union(*_YES_AND_NO) and not any(lowered <= pair for pair in _YES_AND_NO):
        return [f"The labels {_spelled(every)} are each a class. Join them with {_CURE}"]
    return []


def _apart(kinds: Sequence[frozenset[str]]) -> list[frozenset[str]]:
    """Return two sets of classes that no chain of overlapping sets connects, if there are any."""
    reached, rest = set(kinds[0] if kinds else ()), list(kinds)
    while joined := [own for own in rest if not reached.isdisjoint(own)]:
        rest = [own for own in rest if reached.isdisjoint(own)]
        reached.update(*joined)
    return [kinds[0], rest[0]] if rest else []


def _shifted(kinds: Sequence[frozenset[str]]) -> list[frozenset[str]]:
    """Return both sets if some sites number the classes from 0 and the others from 1."""
    count = len(kinds[0]) if kinds else 0
    counted = [frozenset(map(str, range(start, start + count))) for start in (0, 1)]
    return counted if set(kinds) == set(counted) else []


def _spelled(classes: Collection[str]) -> str:
    return f"({listed(sorted(classes, key=natural_order), 4)})"
