"""Applies `data.scale` and `data.rename`, which bring a site's units and codes to the others'."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.settings import CONVERSION, DataSettings
from fedpeel.data.tables import cells
from fedpeel.data.tables.records import Recorder
from fedpeel.errors import InputError
from fedpeel.text import suggest

Change = Callable[[NDArray[Any]], NDArray[Any]]


class Conversions:
    """The changes to the records of a table, each for one column at one site or at all."""

    def __init__(
        self,
        recorder: Recorder,
        settings: DataSettings,
        sites: Sequence[str],
        part: bool,
        lenient: bool = False,
    ) -> None:
        """Take each row's site. Data that is only a `part` need not have every site.

        If `lenient`, a change to a column that the records lack is skipped.
        """
        self._recorder, self._part, self._lenient = recorder, part, lenient
        self._sites = np.array(sites, object)
        self._changes: list[tuple[int, str, Change]] = []
        for found in filter(None, map(CONVERSION.fullmatch, settings.scale or ())):
            factor, offset = float(found[2]), float(found[3] or 0)
            self._add("scale", "number", found[1], partial(np.polyval, [factor, offset]))
        for entry in settings.rename or ():
            old, _, new = entry.rpartition(":")
            place, _, old = old.rpartition("/")
            column = cells.key(place.rpartition("/")[2])
            self._add("rename", "category", place, partial(self._renamed, column, old, new))

    def apply(self, records: NDArray[Any], first: int) -> NDArray[Any]:
        """Change records that begin at the table's row `first`. No value is changed twice."""
        values, sites = records["values"], self._sites[first : first + len(records)]
        given = values.copy() if self._changes else values
        for column, site, change in self._changes:
            changed = change(given[:, column])
            rows = (changed != given[:, column]) & ((sites == site) if site else True)
            values[rows, column] = changed[rows]
        return records

    def _add(self, key: str, kind: str, place: str, change: Change) -> None:
        columns = {
            at.name: n for n, at in enumerate(self._recorder.layout.columns) if at.kind == kind
        }
        site, _, name = ("", "", place) if cells.key(place) in columns else place.rpartition("/")
        if cells.key(name) not in columns:
            if self._lenient:
                return
            raise InputError(
                f"data.{key}: no input of the kind `{kind}` is named `{name}`. "
                + suggest(name, columns),
                code="data.no-such-column",
            )
        if site and site not in self._sites and not self._part:
            advice = suggest(site, filter(None, set(self._sites)))
            raise InputError(
                f"data.{key}: there is no site `{site}`. {advice}", code="data.no-such-domain"
            )
        self._changes.append((columns[cells.key(name)], site, change))

    def _renamed(self, column: str, old: str, new: str, codes: NDArray[Any]) -> NDArray[Any]:
        code = partial(self._recorder.code, column)
        return np.where(codes == code(old), code(new), codes)
