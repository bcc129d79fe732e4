"""Classes and domains that were typed by hand, and so not always alike."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from fedpeel.data.tables import cells
from fedpeel.text import listed

Name = TypeVar("Name", str, str | None)
_USUAL_AT_LEAST = 3


def unified(names: Sequence[Name], kind: str) -> tuple[list[Name], list[str]]:
    """With the commonest spelling of each name, and notes."""
    counts = Counter(name for name in names if name)
    commonest: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        commonest.setdefault(cells.loosely(name), name)
    usual = {name: commonest[cells.loosely(name)] for name in counts}
    changed = listed(f"`{name}` as `{own}`" for name, own in usual.items() if name != own)
    notes = [f"Read as one {kind}: {changed}."] * bool(changed)
    totals = Counter(usual[name] for name in counts.elements())
    single = [name for name, count in totals.items() if count == 1]
    if single and 2 * len(single) < len(totals) and max(totals.values()) >= _USUAL_AT_LEAST:
        notes.append(f"Only one row has the {kind} {listed(single)}. Is that a slip?")
    return [usual[name] if name else name for name in names], notes
