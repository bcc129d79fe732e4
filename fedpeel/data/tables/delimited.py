"""CSV and TSV: finding the separator and the header, and refusing rows that do not fit them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

from fedpeel.data.tables import cells
from fedpeel.data.tables.table import Table, read_once
from fedpeel.errors import InputError
from fedpeel.settings.files import TextFile
from fedpeel.text import counted

_SEPARATORS = ",;\t|"
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?\s*", re.I)
_NO_ROW = re.compile(r"|```\w*|sep=.?|\x1a")
_SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 30
_MOST_CELL_CHARACTERS = 10_000_000

Row = tuple[int, list[str]]


def delimited_table(file: TextFile, expected: Collection[str]) -> Table:
    """`expected` are column names, which tell the header from what stands above it."""
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CELL_CHARACTERS))
    separator = _separator(file, expected)
    quoted = separator != "\t" or _quotes_pair_up(file)
    sample = list(islice(_rows(file, separator, quoted), _SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{file.path} is empty. Export it again.")
    position = _header_position(sample, expected)
    start, header = sample[position]
    while not header[-1].strip():
        header = header[:-1]
    if not set(map(cells.key, header)) & set(expected) and any(map(_is_number, header)):
        raise InputError(
            f"{file.path}, line {start} holds numbers where the columns' names belong. "
            "Add a header, with `label` above the classes."
        )

    notes = [f"Passed over in {file.path.name}: {counted(position, 'row')} above the header."]
    notes *= bool(position)
    below = [row for _, row in sample[position + 1 :]]
    units = sample[position + 1][0] if _starts_with_units(below) else 0
    notes += [f"Passed over in {file.path.name}: the units in line {units}."] * bool(units)

    def body() -> Iterator[Row]:
        above, width = max(start, units), len(header)
        for line, row in _without_total(_rows(file, separator, quoted), file.path.name, notes):
            if line <= above or ((cut := row[:width]) == header and width > 1):
                continue
            if len(row) < width and row[0].startswith("#"):
                continue
            if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                raise InputError(
                    f"{file.path}, line {line} has {counted(len(row), 'cell')}, but the header in "
                    f"line {start} has {len(header)}. Mend or remove the line, and put quotes "
                    f"around any cell that holds {separator!r}."
                )
            yield line, cut

    return Table(str(file.path), header, read_once(body()), separator=separator, notes=notes)


def _rows(file: TextFile, separator: str, quoted: bool, strict: bool = True) -> Iterator[Row]:
    """Each row that holds anything, with its first line."""
    reader = csv.reader(
        file.lines(),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for row in reader:
            if not _NO_ROW.fullmatch("".join(row).strip()):
                yield line, row
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{file.path}, line {line} opens a quote that does not close at the end of a cell. "
            'Within quotes, write a quote twice: "a ""b"" c".'
        ) from None


def _separator(file: TextFile, expected: Collection[str]) -> str:
    """The one under which a header appears, and the most rows have one width."""
    if declared := re.fullmatch(r'"?sep=([^"\n])"?\n?', next(file.lines(), "")):
        return declared[1]

    def merit(separator: str) -> tuple[bool, int, int]:
        rows: list[Row] = []
        with suppress(InputError):
            rows += islice(_rows(file, separator, separator != "\t", strict=False), _SAMPLE_ROWS)
        top = (cells.key(cell) for _, row in rows[:_MOST_TITLE_ROWS] for cell in row)
        widths = Counter(len(row) for _, row in rows if len(row) > 1)
        count, width = max(((count, width) for width, count in widths.items()), default=(0, 0))
        return any(name in expected for name in top), count, width

    if cells.key(next(file.lines(), "")) in expected:  # one column, whose cells may hold anything
        return "\t"
    return max(_SEPARATORS, key=merit)


def _quotes_pair_up(file: TextFile) -> bool:
    """Many programs write tabs between cells and leave quotes as they are."""
    try:
        for _ in _rows(file, "\t", quoted=True):
            pass
    except InputError:
        return False
    return True


def _header_position(sample: list[Row], expected: Collection[str]) -> int:
    """The row with the most expected names, or else the first that is about full."""
    filled = [[cells.key(cell) for cell in row if cell.strip()] for _, row in sample]
    widths = sorted(map(len, filled))
    usual = widths[len(widths) // 2]
    first_full = next(
        at for at, row in enumerate(filled) if len(row) >= max(usual - 1, min(usual, 2))
    )

    def merit(at: int) -> tuple[int, bool]:
        row = filled[at]
        plausible = at == first_full or (2 * len(row) > usual and not any(map(_is_number, row)))
        return plausible * len(set(row) & set(expected)), at == first_full

    return max(range(min(len(filled), max(_MOST_TITLE_ROWS, first_full + 1))), key=merit)


def _starts_with_units(rows: list[list[str]]) -> bool:
    """Whether the first row has words above columns of numbers, and nothing above the others."""
    first, *others = rows[:_MOST_TITLE_ROWS] or [[]]
    if len(others) < 2 or any(map(_is_number, first)):
        return False
    return all(
        re.fullmatch(r"-?|\[.*\]|\(.*\)", cell.strip())
        or (cells.readings(cell) and all(_is_number(row[at]) for row in others[:3] if row[at:]))
        for at, cell in enumerate(first)
    )


def _without_total(rows: Iterator[Row], name: str, notes: list[str]) -> Iterator[Row]:
    """A last row that begins with `Total`, as no other does, is a spreadsheet's sum."""
    held, ordinary = None, False
    for line, row in rows:
        if held:
            yield held
            held, ordinary = None, True
        if not ordinary and len(row) > 1 and _TOTAL.fullmatch(row[0]):
            held = line, row
        else:
            yield line, row
    if held:
        notes.append(f"Passed over in {name}: the total in line {held[0]}.")


def _is_number(cell: str) -> bool:
    return cells.readings(cell) not in (None, (None, None))
