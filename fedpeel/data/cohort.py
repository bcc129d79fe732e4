"""What the table of the cohort says of one client's columns."""

from itertools import islice

import numpy as np

from fedpeel.data.dataset import Dataset
from fedpeel.data.source import Rows
from fedpeel.data.statistics import Summary

MOST_COLUMNS = 100
_MOST_CATEGORIES, _MOST_CODES = 20, 6


def summary_of(dataset: Dataset, rows: Rows) -> Summary:
    """Return the data set's summary of these rows, with `levels` for its first columns."""
    if not (dataset.layout or dataset.targets):
        return {}
    summary, ordered = dataset.summary(rows), np.sort(rows)
    for name in islice(summary, MOST_COLUMNS):
        levels = {level: len(own) for level, own in rows_by_level(dataset, name, ordered).items()}
        summary[name] = summary[name].model_copy(update={"levels": levels})
    return summary


def rows_by_level(dataset: Dataset, column: str, rows: Rows) -> dict[str, Rows]:
    """Return the rows of each value of a column, if it has few categories or few whole numbers."""
    values, names = dataset.values_of(column, rows), dataset.categories.get(column)
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) > (_MOST_CATEGORIES if names else _MOST_CODES) or (distinct % 1).any():
        return {}
    return {names[int(at)] if names else str(int(at)): rows[values == at] for at in distinct}
