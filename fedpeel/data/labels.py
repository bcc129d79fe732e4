"""Numbers the names of classes, and matches the classes of different data sets."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.source import UNLABELLED, Rows
from fedpeel.data.spellings import among_sites
from fedpeel.errors import InputError
from fedpeel.text import listed, natural_order

MAX_CLASSES = 5_000


def numbered(
    names: Sequence[str | None], order: Sequence[str] | None = None
) -> tuple[list[str], Rows]:
    """Return the distinct names, and each name's index among them. None gives `UNLABELLED`.

    The names in `order` come first, and the others follow in natural order.
    """
    known = list(dict.fromkeys(order or ()))
    others = {name for name in set(names) if name is not None} - set(known)
    distinct = known + sorted(others, key=natural_order)
    index = {None: UNLABELLED} | {name: number for number, name in enumerate(distinct)}
    return distinct, np.array([index[name] for name in names], dtype=np.int64)


def by_number(labels: Sequence[str | None]) -> list[str] | None:
    """Return the classes "0", "1" and so on if all labels are small numbers, or else None.

    Each label then remains the index of its class, as a user's model may expect.
    """
    names = set(filter(None, labels))
    if not names or not all(name.isdecimal() and name == str(int(name)) for name in names):
        return None
    count = max(map(int, names)) + 1
    return [str(index) for index in range(count)] if count <= 2 * len(names) + 10 else None


def matched(labels: Rows, names: Sequence[str], classes: Sequence[str], source: str) -> Rows:
    """Return labels that index `names` as indices into a run's `classes`.

    Letter case is ignored unless two classes differ only in it. Other spellings, such as `yes` for
    `1`, count where only one reading is possible.
    """
    if aliases := among_sites([names, classes]):
        meant = {aliases.get(name, name): name for name in classes}
        names = [meant.get(aliases.get(name, name), name) for name in names]
    spellings = Counter(name.casefold() for name in classes)
    loosely = {n.casefold(): at for at, n in enumerate(classes) if spellings[n.casefold()] == 1}
    exactly = {name: at for at, name in enumerate(classes)}
    indices = np.array([exactly.get(name, loosely.get(name.casefold(), -1)) for name in names])
    if unknown := [names[label] for label in np.unique(labels) if indices[label] < 0]:
        raise InputError(
            f"{source} has classes that the model does not know: {listed(unknown)}. It knows "
            f"{listed(classes, 20) or 'none'}. Rename them, or choose the others with "
            "data.classes.",
            code="data.unknown-class",
        )
    return np.asarray(indices[labels])


def name_of(value: NDArray[Any]) -> str:
    """Return the name of the class or domain that a user's sample gives as a number or string."""
    if value.size != 1:
        raise InputError(
            "a label has several values. For several labels per sample, set task=multilabel. "
            "For a time and an event, set task=survival.",
            code="data.bad-targets",
        )
    item = value.item()
    if isinstance(item, float) and not item.is_integer():
        raise InputError(
            f"{item} is not a class or domain: use whole numbers or names, or task=regression.",
            code="data.bad-targets",
        )
    return item if isinstance(item, str) else str(int(item))


def united(lists: Sequence[Sequence[str]]) -> list[str]:
    """Return one list of classes for several. Two spellings merge unless one list has both."""
    if all(own == lists[0] for own in lists):
        return list(lists[0])
    aliases = among_sites(lists)
    lists = [[aliases.get(name, name) for name in own] for own in lists]
    apart = {name for own in lists for name, n in Counter(map(str.casefold, own)).items() if n > 1}
    first: dict[str, str] = {}
    for name in (name for own in lists for name in own):
        first.setdefault(name if name.casefold() in apart else name.casefold(), name)
    return sorted(first.values(), key=natural_order)
