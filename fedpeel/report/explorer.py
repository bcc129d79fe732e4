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


@dataclass(frozen=True)
class Explorer:
    data: dict[str, Any]
    caption: str
    title: str = "One round, one client"


def explorer(run: Run) -> Explorer | None:
    if run.layers.empty:
        return None
    every = sorted(run.layers["round"].unique().tolist())
    rounds = every[:: -math.ceil(len(run.layers) / _MOST_VALUES)][::-1]
    own = run.layers[run.layers["round"].isin(rounds)].dropna(subset="value")
    alike = views.by_depth(run).loc[own.index]
    places = ["round", "depth", "layer", "metric", "stage"]
    means = alike.groupby(places, as_index=False).value.mean().assign(client=_ALL)
    cells: dict[str, dict[str, dict[str, Any]]] = {str(round): {} for round in rounds}
    for (round, client), rows in pd.concat([means, own]).groupby(["round", "client"]):
        cells[str(round)][client] = _layers(rows)
    blocks = run.metrics[run.metrics.metric.isin(["restored-block", "restored-part"])]
    for (round, client), rows in blocks[blocks["round"].isin(rounds)].groupby(["round", "client"]):
        ordered = rows.sort_values("metric", kind="stable").drop_duplicates("item")
        cell = cells[str(round)].setdefault(client, {})
        cell["restored"] = list(
            zip(abbreviated(list(ordered["item"])), _plain(ordered.value), strict=True)
        )
    points = run.embeddings[
        (run.embeddings.picture == "own") & run.embeddings["round"].isin(rounds)
    ]
    classes = sorted(points["class"].unique(), key=natural_order)
    for (round, client, stage), rows in points.groupby(["round", "client", "stage"]):
        columns = rows.x.tolist(), rows.y.tolist(), map(classes.index, rows["class"])
        cell = cells[str(round)].setdefault(client, {})
        cell.setdefault("points", {})[stage] = list(zip(*columns, strict=True))
    data = {
        "cells": cells,
        "clients": sorted(own.client.unique(), key=natural_order),
        "measures": list(run.layers.metric.unique()),
        "stages": views.stages(run),
        "metric": views.studied_metric(run),
        "scores": _scores(run),
        "classes": classes,
        "colours": COLOURS,
    }
    if views.no_layer_moved(run):
        data["measures"] = list(run.layers[run.layers.stage != "pair"].metric.unique())
    caption = (
        "Pick a round, a client and a measure, and hover over a mark for its value. What a client "
        "put back, and its t-SNE, are there for the rounds and clients that were studied. "
        '"All" is those that trained in the round.'
    )
    thinned = f" {len(rounds)} of the {len(every)} analysed rounds are offered: layers.csv has all."
    return Explorer(data, caption + thinned * (rounds != every))


def _layers(rows: pd.DataFrame) -> dict[str, Any]:
    names = dict(sorted(zip(rows.depth, rows.layer, strict=True)))
    position = {depth: at for at, depth in enumerate(names)}
    values: dict[str, dict[str, list[float | None]]] = {}
    for metric, stage, depth, value in zip(
        rows.metric, rows.stage, rows.depth, _plain(rows.value), strict=True
    ):
        values.setdefault(metric, {}).setdefault(stage, [None] * len(names))[position[depth]] = (
            value
        )
    return {"layers": abbreviated(list(names.values())), "values": values}


def _scores(run: Run) -> dict[str, dict[str, list[Any]]]:
    metric = views.studied_metric(run)
    scored = views.by_client(run, metric).dropna(subset="post").reset_index("client")
    frames = {_ALL: views.paired(views.pooled(run, metric))}
    frames |= dict(list(scored.groupby("client")))
    return {
        client: {
            "rounds": frame.index.tolist(),
            "pre": _plain(frame.pre),
            "post": _plain(frame.post),
        }
        for client, frame in frames.items()
    }


def _plain(values: "pd.Series[float]") -> list[float | None]:
    return [float(f"{value:.4g}") if math.isfinite(value) else None for value in values]
