"""What one cell means, however a person or a spreadsheet wrote it."""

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
"""A cell's value if decimals follow a point, and if they follow a comma."""


def written(cell: Any) -> str:
    """The cell as trimmed text. Nothing, and NaN, are ""."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.replace("\0", "").strip().lstrip("\ufeff"))
    if cell is None or (isinstance(cell, numbers.Number) and cell != cell):
        return ""
    return str(cell)


def key(name: Any) -> str:
    """A column's name, by which it is found."""
    return " ".join(written(name).casefold().split())


def name(cell: Any) -> str:
    """A class, domain or group. 1.0 is 1 and TRUE is true, as each program has its own way."""
    text = written(cell).translate(_NARROW)
    if text.lower() in ("true", "false"):
        return text.lower()
    whole = re.fullmatch(r"(-?[0-9]+)[.,]00?", text)
    return whole[1] if whole else text


def label(cell: Any) -> str | None:
    text = name(cell)
    return None if text.lower() in _NO_LABEL else text


def loosely(text: str) -> str:
    """Without letter case and a full stop, but for short codes: `Aa` is not `AA`."""
    core = " ".join(text.split()).removesuffix(".")
    return core.casefold() if len(core) > 2 or core.lower() == "no" else core or text


def category(cell: Any) -> str | None:
    text = name(cell)
    return None if text.lower() in _MISSING else loosely(text)


def is_nested(cell: Any) -> bool:
    return isinstance(cell, list | tuple | dict | bytes) or getattr(cell, "ndim", 0) > 0


def is_date(cell: Any) -> bool:
    return isinstance(cell, datetime.date | datetime.time) or bool(_DATE.fullmatch(key(cell)))


def readings(cell: Any) -> Readings | None:
    """None for a missing value, and (None, None) for one that is no number."""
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
    """The number in a value such as `<5`, which a laboratory gives beyond what it can measure."""
    found = _CENSORED.fullmatch(written(cell)) if isinstance(cell, str) else None
    return found[1] if found and is_number(found[1]) else None


def _number(text: str) -> float | None:
    return float(re.sub("[, ']", "", text)) if _NUMBER.fullmatch(text) else None
