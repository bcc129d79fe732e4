"""Doubts columns whose units or codes seem to differ between the sites.

Sites also differ for good reasons, as a children's hospital does. Other units have a signature of
their own: they multiply a column's mean and its spread alike, and leave the other columns alone.
"""

import math
from collections.abc import Mapping

from fedpeel.data import spellings
from fedpeel.data.settings import DataSettings
from fedpeel.data.statistics import ColumnSummary, Summary
from fedpeel.data.tables import cells
from fedpeel.errors import InputError

_FEWEST_VALUES = 10
_LEAST_FACTOR, _SURE_FACTOR = 2, 8
_APART, _DIFFERENT = 1.5, 1.0
"""Gaps between two means, in units of the sum of both standard deviations."""
_MOST_MISMATCH = 1.6
"""How far the factor between two spreads may be from the factor between the means."""


def doubts_on(sites: Mapping[str, Summary], settings: DataSettings) -> list[InputError]:
    """Return the doubts on these sites' summaries, except those that the settings have settled."""
    doubts = []
    if settings.scale != () and len(sites) > 1:
        places = (at.removesuffix(":1") for at in settings.scale or () if at.endswith(":1"))
        settled = {cells.key(place.rpartition("/")[2]) for place in places}
        first = max(sorted(sites), key=lambda name: sum(at.count for at in sites[name].values()))
        for name in sorted(sites.keys() - {first}):
            for column in sorted(_in_other_units(sites[first], sites[name]) - settled):
                doubts.append(_on_units(column, {at: sites[at][column] for at in (first, name)}))
    if settings.rename != ():
        for column in next(iter(sites.values()), ()):
            held = {name: own[column].categories for name, own in sites.items()}
            aliases = spellings.aliases_among(set().union(*held.values()))
            meant = {name: {aliases.get(at, at) for at in own} for name, own in held.items()}
            if found := spellings.disagreement(meant):
                message = (
                    f"The sites seem to code `{column}` differently: {found}. Join the categories "
                    f"with data.rename=[SITE/{column}/OLD:NEW]. If they differ, set data.rename=[]."
                )
                doubts.append(InputError(message, code="data.sites-disagree"))
    return doubts


def _in_other_units(first: Summary, second: Summary) -> set[str]:
    scaled, differing = set(), set()
    for column, one in first.items():
        other = second[column]
        if min(one.count, other.count) < _FEWEST_VALUES or not (one.squares and other.squares):
            continue
        gap = abs(one.mean - other.mean) / (one.deviation + other.deviation)
        factor = _factor(one, other)
        if factor >= _SURE_FACTOR or (factor >= _LEAST_FACTOR and gap >= _APART):
            scaled.add(column)
        elif gap >= _DIFFERENT:
            differing.add(column)
    return set() if differing else scaled


def _factor(one: ColumnSummary, other: ColumnSummary) -> float:
    """Return the factor by which both the mean and the spread differ, or 1 if there is none."""
    if any(each.mean < each.deviation / 2 for each in (one, other)):
        return 1
    means, spreads = math.log(one.mean / other.mean), math.log(one.deviation / other.deviation)
    return math.exp(abs(means)) if abs(means - spreads) < math.log(_MOST_MISMATCH) else 1


def _on_units(column: str, sites: Mapping[str, ColumnSummary]) -> InputError:
    found = " but ".join(
        f"{own.mean:.4g} ± {own.deviation:.4g} at {name}" for name, own in sites.items()
    )
    convert = f"Convert one site's with data.scale=[SITE/{column}:FACTOR]."
    confirm = f"{column}:1"
    if column.startswith("TARGET "):
        column, convert, confirm = "the target", "Convert one site's in its file.", ""
    return InputError(
        f"The sites seem to have `{column}` in different units: it is {found}. {convert} If the "
        f"sites really differ so much, set data.scale=[{confirm}].",
        code="data.sites-disagree",
    )
