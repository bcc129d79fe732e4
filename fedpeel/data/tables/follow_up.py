"""Recognises the two columns of a follow-up: its time, and whether it ended in an event."""

import re
from collections.abc import Iterable

from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError
from fedpeel.text import listed

HEADER_NAMES = ("time", "duration", "os_time", "futime", "status", "event")
"""The names by which the header of a table with a follow-up is recognised."""

_UNIT = "(days?|weeks?|months?|years?)"
_ENDPOINT = "(os|dss|dfs|dfi|pfs|pfi|rfs|efs|surv|survival|overallsurvival)"
_TIME = re.compile(
    rf"(time|duration|tte|stime|futime|eventtime|timetoevent|followup(time)?|{_ENDPOINT}time)"
    rf"((in)?{_UNIT})?|({_ENDPOINT}|fu){_UNIT}"
)
_EVENT = re.compile(
    rf"event|status|death|dead|died|deceased|outcome|fstat|fustat|vitalstatus|deathevent"
    rf"|event(observed|occurred|indicator)|{_ENDPOINT}(event|status)|os|dss|dfs|dfi|pfs|pfi|rfs|efs"
)
_OPPOSITE = re.compile("cens|alive|living|survived")
_WORDS = dict.fromkeys(("1", "true", "yes", "y", "event", "dead", "died", "death", "deceased"), 1)
_WORDS |= dict.fromkeys(("0", "false", "no", "n", "censored", "no event", "alive", "living"), 0)
_FLAGS = {"1", "true", "yes", "y", "0", "false", "no", "n"}


def times_among(columns: Iterable[str]) -> list[str]:
    """Return the columns that have a usual name for the time."""
    return [column for column in columns if _TIME.fullmatch(_letters(column))]


def events_among(columns: Iterable[str]) -> list[str]:
    """Return the columns that have a usual name for the event."""
    return [column for column in columns if _EVENT.fullmatch(_letters(column))]


def columns_in(table: Table, free: list[str], inputs: list[str]) -> tuple[str, ...]:
    """Return the time and the event column, or nothing if one is missing.

    One of the `inputs` is returned only if no `free` column can have that role.
    """
    found = {
        "time": times_among(free) or times_among(inputs),
        "event": events_among(free) or events_among(inputs),
    }
    if not all(found.values()):
        return ()
    for role, columns in found.items():
        if len(columns) > 1:
            raise InputError(
                f"In {table.name}, each of {listed(f'`{table.spelled(at)}`' for at in columns)} "
                f"could be the {role}. Choose with data.label=[TIME,EVENT], and name other "
                "outcomes in data.drop.",
                code="data.ambiguous",
            )
    return found["time"][0], found["event"][0]


def event_in(name: str) -> int | None:
    """Return 1 if a value says that the event occurred, 0 if it says censored, or else None."""
    numbered = re.fullmatch(r"([01]): ?[^\W\d].*", name)  # as in cBioPortal's `1:DECEASED`
    return _WORDS.get(numbered[1] if numbered else " ".join(name.lower().rstrip(".").split()))


def may_be_reversed(column: str, names: Iterable[str]) -> bool:
    """Return whether a column's name suggests that its 1 or `yes` stands for no event."""
    return bool(_OPPOSITE.search(column)) and any(name.lower() in _FLAGS for name in names)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
