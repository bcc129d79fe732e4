"""The part of a run's page in which the reader picks a round and a client."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from fedpeel.report import views
from fedpeel.report.plots import COLOURS, abbreviated
from fedpeel.runs.reader import Run
from fedpeel.text import natural_order

_MOST_VALUES = 300_000
_ALL = ""
"""The name under which the mean over clients is offered."""

_Cells = dict[str, dict[str, dict[str, Any]]]
"""The data to draw, by round and client."""


@dataclass(frozen=True)
class Explorer:
    data: dict[str, Any]
    """What the script in explorer.toml draws, as JSON."""
    caption: str
    title: str = "Explore one round and one client"


def explorer(run: Run) -> Explorer | None:
    """Return the interactive section, or None if the run analysed no layer."""
    if run.layers.empty:
        return None
    analysed = sorted(run.layers["round"].unique().tolist())
    step = math.ceil(len(run.layers) / _MOST_VALUES)
    rounds = sorted(analysed[::-step])  # the last round is always among them
    own = run.layers[run.layers["round"].isin(rounds)].dropna(subset="value")
    cells = _layer_cells(run, own, rounds)
    has_restored = _add_restorations(cells, run, rounds)
    classes = _add_embeddings(cells, run, rounds)
    measured = run.layers[run.layers.stage != "pair"] if views.no_layer_moved(run) else run.layers
    data = {
        "cells": cells,
        "clients": sorted(own.client.unique(), key=natural_order),
        "measures": list(measured.metric.unique()),
        "stages": views.stages(run),
        "metric": views.studied_metric(run),
        "scores": _scores(run),
        "classes": classes,
        "colours": COLOURS,
    }
    caption = (
        'Pick a round, a client and a measure, and hover over a mark to see its value. "All" '
        "combines the clients that trained in the round."
    )
    if has_restored:
        caption += " A studied client also shows its score with each pre layer put back."
    if classes:
        caption += " The t-SNE appears only for the rounds and clients that were studied."
    if rounds != analysed:
        caption += (
            f" To keep the page small, it offers {len(rounds)} of the {len(analysed)} analysed "
            "rounds. All of them are in layers.csv."
        )
    return Explorer(data, caption)


def _layer_cells(run: Run, own: pd.DataFrame, rounds: list[int]) -> _Cells:
    """Return each client's layer measures from the rows `own`, and their means as `_ALL`."""
    alike = views.by_depth(run).loc[own.index]
    places = ["round", "depth", "layer", "metric", "stage"]
    means = alike.groupby(places, as_index=False).value.mean().assign(client=_ALL)
    cells: _Cells = {str(round): {} for round in rounds}
    for (round, client), rows in pd.concat([means, own]).groupby(["round", "client"]):
        cells[str(round)][str(client)] = _layers(rows)
    return cells


def _add_restorations(cells: _Cells, run: Run, rounds: list[int]) -> bool:
    """Add the `restoration` study to the cells, and return whether there was any."""
    restored = run.metrics[run.metrics.metric.isin(["restored-block", "restored-part"])]
    restored = restored[restored["round"].isin(rounds)]
    for (round, client), rows in restored.groupby(["round", "client"]):
        ordered = rows.sort_values("metric", kind="stable").drop_duplicates("item")
        names = abbreviated(list(ordered["item"]))
        cell = cells[str(round)].setdefault(str(client), {})
        cell["restored"] = list(zip(names, _rounded(ordered.value), strict=True))
    return not restored.empty


def _add_embeddings(cells: _Cells, run: Run, rounds: list[int]) -> list[str]:
    """Add each client's t-SNE to the cells, and return the classes that the points index."""
    points = run.embeddings
    points = points[(points.picture == "own") & points["round"].isin(rounds)]
    classes: list[str] = sorted(points["class"].unique(), key=natural_order)
    for (round, client, stage), rows in points.groupby(["round", "client", "stage"]):
        columns = rows.x.tolist(), rows.y.tolist(), map(classes.index, rows["class"])
        cell = cells[str(round)].setdefault(str(client), {})
        cell.setdefault("points", {})[stage] = list(zip(*columns, strict=True))
    return classes


def _layers(rows: pd.DataFrame) -> dict[str, Any]:
    names = dict(sorted(zip(rows.depth, rows.layer, strict=True)))
    position = {depth: at for at, depth in enumerate(names)}
    values: dict[str, dict[str, list[float | None]]] = {}
    for metric, stage, depth, value in zip(
        rows.metric, rows.stage, rows.depth, _rounded(rows.value), strict=True
    ):
        series = values.setdefault(metric, {}).setdefault(stage, [None] * len(names))
        series[position[depth]] = value
    return {"layers": abbreviated(list(names.values())), "values": values}


def _scores(run: Run) -> dict[str, dict[str, list[Any]]]:
    metric = views.studied_metric(run)
    scored = views.by_client(run, metric).dropna(subset="post").reset_index("client")
    frames = {_ALL: views.paired(views.pooled(run, metric))}
    frames |= dict(list(scored.groupby("client")))
    return {
        client: {
            "rounds": frame.index.tolist(),
            "pre": _rounded(frame.pre),
            "post": _rounded(frame.post),
        }
        for client, frame in frames.items()
    }


def _rounded(values: "pd.Series[float]") -> list[float | None]:
    """Round to four digits to keep the page small. JSON has no NaN, so that becomes None."""
    return [float(f"{value:.4g}") if math.isfinite(value) else None for value in values]
