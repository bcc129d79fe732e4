"""Finds names in a data set that may identify people, judging only by their form and counts."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from fedpeel.data.dataset import Dataset
from fedpeel.data.source import UNLABELLED

_TELLING = re.compile(
    r"""(?<!^n)(?<!\d)\d{5}                     # a record's number, but no WordNet class
    | \d{4}[-/._]\d\d?[-/._]\d\d? | \d\d?[-/._]\d\d?[-/._]\d{4} | \d{3}[- ]\d{2,3}[- ]\d{4}
    | (?=[a-f]*\d)[0-9a-f]{12} | \w@\w+\.\w | [^\W\d]\^[^\W\d]  # a hash, an address, DICOM's name
    | ^(patient|subject|sub|participant|case|mrn)[-_ #]*\d""",
    re.IGNORECASE | re.VERBOSE,
)
_NUMBERED = re.compile(r"(p|pt|pat|id|pid)[-_ ]?\d+", re.IGNORECASE)
_FEWEST_NUMBERED = 3  # p16 and p53 are proteins
_FEWEST_SINGLES = 10


def suspects(dataset: Dataset) -> list[str]:
    """Return the classes, domains and categories whose names may identify a person."""
    found = _nested_classes(dataset)
    for counts in _counts_of_names(dataset):
        numbered = list(filter(_NUMBERED.fullmatch, counts))
        singles = [name for name, count in counts.items() if count == 1]
        if len(numbered) >= _FEWEST_NUMBERED:
            found += numbered
        if len(singles) >= max(_FEWEST_SINGLES, counts.total() / 2):
            found += singles
        found += filter(_TELLING.search, counts)
    return sorted({*found, *filter(_TELLING.search, dataset.classes)})


def _counts_of_names(dataset: Dataset) -> Iterator[Counter[str]]:
    """Yield the number of samples by class, by domain, and by category for each such column."""
    if dataset.targets is None:
        yield _counted(dataset.classes, dataset.labels[dataset.labels != UNLABELLED])
    if dataset.has_domains:
        yield _counted(dataset.domain_names, dataset.domains)
    for at, column in enumerate(dataset.layout.columns if dataset.layout else ()):
        if names := dataset.categories.get(column.name):
            codes = dataset.inputs["values"][:, at]
            yield _counted(names, codes[~np.isnan(codes)])


def _counted(names: list[str], codes: np.ndarray) -> Counter[str]:
    counts = np.bincount(codes.astype(np.int64), minlength=len(names)).tolist()
    return +Counter(dict(zip(names, counts, strict=True)))


def _nested_classes(dataset: Dataset) -> list[str]:
    """Return the classes that may be patients' folders.

    `class/patient/file` is read as `domain/class/file`, and then each class is in one domain.
    """
    if dataset.layout or dataset.targets or len(dataset.domain_names) < 2:
        return []
    pairs = np.unique([dataset.labels, dataset.domains], axis=1)
    homes = _counted(dataset.classes, pairs[0][pairs[0] != UNLABELLED])
    alone = [name for name, count in homes.items() if count == 1]
    if len(alone) > len(dataset.domain_names) and 4 * len(alone) >= 3 * len(homes):
        return alone
    return []
