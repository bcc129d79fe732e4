"""Finding the columns whose exact sums would give away a few patients' rows, even under masks."""

from fedpeel.data.preparation import Column
from fedpeel.strategies.server import Server

_FEWEST = 5


def sparse_columns(server: Server) -> list[str]:
    """Return the columns in which only a few of all sites' rows differ from the rest.

    Such a column's products with the others add up just those rows. There are none in a simulation,
    or if every site lets its sums leave unmasked.
    """
    if not server.facts.guards_sums:
        return []
    rows = sum(who.samples for who in server.clients)
    return [column.name for column in server.facts.preparation.columns if _is_sparse(column, rows)]


def _is_sparse(column: Column, rows: int) -> bool:
    if column.kind != "number":  # a site names no category of so few
        return False
    if column.flag_missing and (column.mean, column.scale) == (0, 1):
        return True  # no site has enough values to state their mean
    variance = column.mean * (1 - column.mean)
    is_indicator = abs(column.scale**2 - variance) < 0.1 * variance
    return is_indicator and round(rows * min(column.mean, 1 - column.mean)) < _FEWEST
