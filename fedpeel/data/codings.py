"""Detects and joins labels that sites write in different ways, such as 0/1 and no/yes."""

from collections.abc import Collection, Mapping

from fedpeel.data import spellings
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Listing
from fedpeel.errors import InputError
from fedpeel.text import listed, suggest

CURE = (
    "Join them with data.recode=[OLD:NEW,SITE/OLD:NEW]. If they are different classes, set "
    "data.classes=all."
)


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


def join_spellings(listing: Listing) -> None:
    """Give the labels one spelling where only one reading is possible, and doubt the others."""
    sites = by_site(listing)
    every = set().union(*sites.values())
    aliases = spellings.among_sites(sites.values())
    if not aliases and all(map(spellings.is_yes_or_no, every)):
        aliases = spellings.aliases_among(every)
    if aliases:
        listing.labels = [aliases.get(label or "", label) for label in listing.labels]
        listing.classes = None
        changed = listed(f"`{name}` as `{aliases[name]}`" for name in sorted(aliases))
        listing.notes.append(f"Read as one class: {changed}.")
    listing.doubts += doubts_on(by_site(listing))


def doubts_on(sites: Mapping[str, Collection[str]]) -> list[InputError]:
    """Return a doubt if the sites' classes look like different codes for the same labels."""
    if (found := spellings.disagreement(sites)) is None:
        return []
    message = f"The sites seem to code the label differently: {found}. {CURE}"
    return [InputError(message, code="data.sites-disagree")]
