"""Interprets one cell, however a person or a spreadsheet wrote it."""

import datetime
import numbers
import re
import unicodedata
from decimal import Decimal
from typing import Any

_NO_LABEL = {
    *("", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "\\n"),
    *("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
}
_MISSING = _NO_LABEL | {
    *("none", "nat", "n.a.", "-", "--", "–", "—", "."),
    *("inf", "-inf", "+inf", "infinity", "-infinity"),
}
_NARROW = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)} | {0xA0: 0x20}
TOO_LARGE = 1e30  # a fill value, whose square would swamp every statistic
_NUMBER = re.compile(
    r"[-+]?(([0-9]+|[1-9][0-9]{0,2}([, '][0-9]{3})+|[1-9][0-9]?(,[0-9]{2})+,[0-9]{3})(\.[0-9]*)?"
    r"|\.[0-9]+)(e[-+]?[0-9]+)?"
)
_SIGNS = str.maketrans({"−": "-", "–": "-", "’": "'"} | dict.fromkeys("$€£¥₹%"))
_CENSORED = re.compile(r"[<>≤≥＜＞]=?\s*(.+)")
_SWAPPED = str.maketrans(".,", ",.")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}([-/.])\d\d?\2\d{{1,4}}|\d\d?[- .]+{_MONTH}[- ,]+\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})([t ,]+\d\d?:\d\d.*)?"
)

Readings = tuple[float | None, float | None]
"""A cell's value if its decimal mark is a point, and its value if that is a comma."""


def written(cell: Any) -> str:
    """Return the cell as trimmed text. None and NaN give an empty string."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.replace("\0", "").strip().lstrip("\ufeff"))
    if cell is None or (isinstance(cell, numbers.Number) and cell != cell):
        return ""
    return str(cell)


def key(name: Any) -> str:
    """Return a column's name as it is looked up: in lower case, with single spaces."""
    return " ".join(written(name).casefold().split())


def name(cell: Any) -> str:
    """Return the cell as the name of a class, domain or group.

    `1.0` becomes `1` and `TRUE` becomes `true`, since programs write them differently.
    """
    text = written(cell).translate(_NARROW)
    if text.lower() in ("true", "false"):
        return text.lower()
    whole = re.fullmatch(r"(-?[0-9]+)[.,]00?", text)
    return whole[1] if whole else text


def label(cell: Any) -> str | None:
    """Return the cell as a class name, or None if it marks a missing label."""
    text = name(cell)
    return None if text.lower() in _NO_LABEL else text


def loosely(text: str) -> str:
    """Return the text in lower case and without a final full stop, for comparing spellings.

    Codes of one or two letters keep their case, because `Aa` and `AA` may differ.
    """
    core = " ".join(text.split()).removesuffix(".")
    return core.casefold() if len(core) > 2 or core.lower() == "no" else core or text


def category(cell: Any) -> str | None:
    """Return the cell as a category, or None if it marks a missing value."""
    text = name(cell)
    return None if text.lower() in _MISSING else loosely(text)


def is_nested(cell: Any) -> bool:
    """Return whether the cell holds several values or bytes, and not one plain value."""
    return isinstance(cell, list | tuple | dict | bytes) or getattr(cell, "ndim", 0) > 0


def is_date(cell: Any) -> bool:
    return isinstance(cell, datetime.date | datetime.time) or bool(_DATE.fullmatch(key(cell)))


def readings(cell: Any) -> Readings | None:
    """Return the cell's `Readings`. A missing value gives None, and other text (None, None)."""
    if isinstance(cell, numbers.Real | Decimal):
        number: Any = cell
        usable = number == number and abs(number) < TOO_LARGE
        return (float(number), float(number)) if usable else None
    text = unicodedata.normalize("NFKC", written(cell)).lower()
    if text in _MISSING:
        return None
    if text in ("true", "false"):
        return float(text == "true"), float(text == "true")
    text = text.translate(_SIGNS).strip()
    if negative := re.fullmatch(r"\((.+)\)|(.+)-", text):  # as accountants write it
        text = "-" + (negative[1] or negative[2]).strip()
    point, comma = _number(text), _number(text.translate(_SWAPPED))
    return None if max(abs(point or 0), abs(comma or 0)) >= TOO_LARGE else (point, comma)


def is_number(cell: Any) -> bool:
    return readings(cell) not in (None, (None, None))


def limit(cell: Any) -> str | None:
    """Return the number in a censored value such as `<5`, or None for any other cell.

    Laboratories write such values for results outside the range that they can measure.
    """
    found = _CENSORED.fullmatch(written(cell)) if isinstance(cell, str) else None
    return found[1] if found and is_number(found[1]) else None


def _number(text: str) -> float | None:
    return float(re.sub("[, ']", "", text)) if _NUMBER.fullmatch(text) else None
