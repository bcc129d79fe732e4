"""Tables as papers print them: a row for each method, and a column for each setting or domain."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from fedpeel.report import views
from fedpeel.report.leaderboard import LARGEST_CLASS, Leaderboard, score_cell, spread
from fedpeel.report.standings import Standing, are_chosen, words
from fedpeel.report.table import Strong, Table


def by_setting(board: Leaderboard, across: bool) -> Table | None:
    """Return a table with a column for each condition, or None if there is only one.

    With `across`, only the last key of a condition makes the columns. The other keys group rows.
    """
    if len(board.conditions) < 2:
        return None
    first = board.standings[0]
    cells: dict[tuple[str, str], dict[str, str]] = {}
    unchosen = Counter((each.condition, each.method) for each in board.standings)
    several = {method for (_, method), count in unchosen.items() if count > 1}
    places = {}
    for condition in board.conditions:
        *rest, last = list(words(condition).values()) if across else [condition]
        places[condition] = " ".join(rest), last or "–"
    for standing, record in zip(board.in_order(), board.records, strict=True):
        group, column = places[standing.condition]
        name = standing.label if standing.method in several else standing.method
        cells.setdefault((group, name), {})[column] = score_cell(record, first.stage)
    for condition, (group, column) in places.items():
        if scores := board.largest_class(condition):
            cells.setdefault((group, LARGEST_CLASS), {})[column] = spread(scores, first.metric)
    groups, columns = (list(dict.fromkeys(each)) for each in zip(*places.values(), strict=True))
    rows = [
        [group, name, *(own.get(column, "–") for column in columns)]
        for (group, name), own in sorted(cells.items(), key=lambda item: groups.index(item[0][0]))
    ]
    title = "Results by setting"
    caption = f"{_caption(first, 'of the saved models')}{board.marks()}"
    if any(each.split == "unseen" for each in board.standings):
        caption += " Where a run has a held-out domain, the score is on that domain."
    if any(groups):
        return Table(title, ["condition", "method", *columns], rows, caption, text_columns=2)
    return Table(title, ["method", *columns], [row[1:] for row in rows], caption)


def by_domain(rivals: Sequence[Standing]) -> Table | None:
    """Return one condition's scores with a column for each domain, if it has several."""
    first, scores = rivals[0], [domain_scores(each) for each in rivals]
    domains = list(dict.fromkeys(name for each in scores for name in each))
    if len(domains) < 2:
        return None
    columns = [[each.get(name, pd.Series()).dropna() for each in scores] for name in domains]
    columns.append([each.mean(axis=1).dropna() for each in scores])
    cells, is_chosen = [], are_chosen(rivals)
    for column in columns:
        merits = pd.Series([first.metric.sign * own.mean() for own in column])
        texts = (spread(list(own), first.metric) for own in column)
        marks = (Strong if best else str for best in (merits == merits.max()) & is_chosen)
        cells.append([mark(text) for mark, text in zip(marks, texts, strict=True)])
    rows = [[each.label, *row] for each, *row in zip(rivals, *cells, strict=True)]
    title, caption = "Results by domain", _caption(first, "in the last round")
    if is_chosen:
        caption += f" The {first.metric.best} score of a column is marked."
    if first.condition:
        title += f": {first.condition}"
        caption += f" These runs have {first.condition}."
    return Table(title, ["method", *domains, "mean"], rows, caption)


def domain_scores(standing: Standing) -> pd.DataFrame:
    """Return the last round's scores, with a row for each seed and a column for each domain."""
    latest = (views.latest_by(run, "domain", standing.metric) for run in standing.runs)
    return pd.DataFrame(
        [each.reindex(columns=[standing.stage])[standing.stage] for each in latest]
    ).reset_index(drop=True)


def _caption(standing: Standing, when: str) -> str:
    return (
        f"Test {standing.stage} {standing.metric.label} {when}, as mean ± "
        "standard deviation over seeds."
    )
