"""Matches the spellings of one label or category, such as 0/1 and no/yes, or M and male."""

from collections.abc import Collection, Mapping, Sequence

from fedpeel.text import listed, natural_order

_NO_AND_YES = (
    *(("no", "yes"), ("false", "true"), ("negative", "positive"), ("neg", "pos")),
    *(("n", "y"), ("0", "1")),
)
_TRUTH = {word: bool(at) for pair in _NO_AND_YES for at, word in enumerate(pair)}


def is_yes_or_no(name: str) -> bool:
    return name.lower() in _TRUTH


def aliases_among(names: Collection[str]) -> dict[str, str]:
    """Return each name that can only be a spelling of one of the others, with that other."""
    codes = [name for name in names if len(name) == 1 or name.isdecimal()]
    answers = list(filter(is_yes_or_no, names))
    if not all(map(is_yes_or_no, codes)):  # `n` beside `s` is north, and 1 beside 2 is no yes
        answers = [name for name in answers if name not in codes]
    lowered = set(map(str.lower, answers))
    complete = [pair for pair in _NO_AND_YES if lowered.issuperset(pair)]
    if len(complete) == 1 and complete[0][0].startswith("neg"):
        answers = []  # beside a test's results, `no` may mean that it was not done
    usual: dict[bool, str] = {}
    for name in sorted(answers, key=lambda name: (list(_TRUTH).index(name.lower()), name)):
        usual.setdefault(_TRUTH[name.lower()], name)
    found = {name: usual[_TRUTH[name.lower()]] for name in answers}
    words = {name[0].lower(): name for name in names if name not in codes and name.isalpha()}
    if len(words) == len(names) - len(codes) > 1 and {*map(str.lower, codes)} == words.keys():
        found |= {code: words[code.lower()] for code in codes}
    return {name: meant for name, meant in found.items() if name != meant}


def among_sites(sites: Collection[Collection[str]]) -> dict[str, str]:
    """Return the aliases among the sites' labels, unless a site has both spellings of a label."""
    every = {name for own in sites for name in own}
    aliases = {"255": "1"} if every == {"0", "1", "255"} else aliases_among(every)
    for own in sites:
        if len({aliases.get(name, name) for name in own}) < len(own):
            return {}
    return aliases


def disagreement(sites: Mapping[str, Collection[str]]) -> str | None:
    """Return the words for two sites that seem to use different codes for the same things.

    That is so if one has numbers where the other has as many words, or if one counts from 0 and
    the other from 1. Sites that just hold different classes do not disagree.
    """
    first: dict[frozenset[str], str] = {}
    for site in sorted(sites, key=natural_order):
        first.setdefault(frozenset(sites[site]), site)
    kinds = [own for own in first if len(own) > 1]
    if apart := _numbers_and_words(kinds) or _shifted(kinds):
        return " and ".join(f"{first[own]} has {spelled(own)}" for own in apart)
    return None


def spelled(names: Collection[str]) -> str:
    return f"({listed(sorted(names, key=natural_order), 4)})"


def _numbers_and_words(kinds: Sequence[frozenset[str]]) -> list[frozenset[str]]:
    numbered = {len(own): own for own in kinds if all(map(str.isdecimal, own))}
    for own in kinds:
        if len(own) in numbered and not any(map(str.isdecimal, own)):
            return [numbered[len(own)], own]
    return []


def _shifted(kinds: Sequence[frozenset[str]]) -> list[frozenset[str]]:
    count = len(kinds[0]) if kinds else 0
    counted = [frozenset(map(str, range(start, start + count))) for start in (0, 1)]
    return counted if set(kinds) == set(counted) else []
