"""The figures of one run. Each is left out where the run has nothing to put in it."""

import numpy as np
import pandas as pd

from fedpeel.report import drawing, views
from fedpeel.report.drawing import COLOURS, STAGE_COLOURS, Picture
from fedpeel.runs.reader import Run
from fedpeel.text import natural_order


def pictures(run: Run) -> list[Picture]:
    layered = [] if views.no_layer_moved(run) else [_change, _heat_map]
    with drawing.style():
        drawers = (_scores, _by_depth, *layered, _agreement, _confusion, _partition)
        drawn = [draw(run) for draw in drawers]
    return [picture for picture in drawn if picture]


def _scores(run: Run) -> Picture | None:
    metric = views.metric_of(run)
    scores = 100 * views.pooled(run, metric)
    if scores.empty:
        return None
    figure, (left, right) = drawing.panels(2)
    if "global" in scores and scores["global"].equals(scores.get("post")):
        scores = scores.drop(columns="global")
    # Pre comes a moment before post, so that the line through both shows each drop.
    moments = {"pre": scores.index - 0.25, "post": scores.index, "global": scores.index}
    teeth = scores.reindex(columns=["pre", "post"]).to_numpy().ravel()
    left.plot(np.column_stack([moments["pre"], moments["post"]]).ravel(), teeth, color="#bbb", lw=1)
    size = 4 if len(scores) <= 50 else 2
    for stage, marker in zip(STAGE_COLOURS, "osD", strict=True):
        if stage in scores:
            colour = STAGE_COLOURS[stage]
            left.plot(moments[stage], scores[stage], marker, color=colour, label=stage, ms=size)
    left.set_ylabel(f"test {metric} (%)")
    left.legend()
    loss = run.metrics[(run.metrics.metric == "loss") & (run.metrics.split == "train")]
    right.plot(loss["round"], loss.value, "o-", color="#444", ms=size / 2)
    right.set_ylabel("training loss")
    for axes in (left, right):
        drawing.count_rounds(axes)
    return Picture.of(
        figure,
        "scores",
        "Scores by round",
        "Pre is each client's model after local training, and post is its model once the aggregate "
        "has reached it. Both are scored on the same held-out samples, so each fall from pre to "
        "post is the work of aggregation. The global model is drawn where it differs from post.",
    )


def _by_depth(run: Run) -> Picture | None:
    titles = {
        "within_variance": "within-class share of variance",
        "alignment": "alignment with the layer's weight",
    }
    values = {metric: views.last_round(views.before_and_after(run, metric)) for metric in titles}
    values = {metric: frame for metric, frame in values.items() if not frame.empty}
    if not values:
        return None
    figure, all_axes = drawing.panels(len(values))
    for axes, (metric, frame) in zip(all_axes, values.items(), strict=True):
        for stage, line in (("pre", "o-"), ("post", "s--")):
            axes.plot(frame[stage].to_numpy(), line, color=STAGE_COLOURS[stage], label=stage)
        drawing.label_ticks(axes.xaxis, frame.index.get_level_values("layer"), slanted=True)
        axes.set_ylabel(titles[metric])
    all_axes[0].legend()
    return Picture.of(
        figure,
        "layers",
        "Each layer before and after aggregation",
        "The input of each layer in the last analysed round, as a mean over clients. Good features "
        "gather by class, so their within-class variance falls with depth (the between-class share "
        "is one minus it). Alignment is 1 when a layer reads exactly the directions in which the "
        "class means lie.",
    )


def _change(run: Run) -> Picture | None:
    moved = views.last_round(views.distances(run))
    moved = moved.reindex(columns=["feature_normalized_l1", "parameter_normalized_l1"])
    if moved.empty:
        return None
    figure, (left, right) = drawing.panels(2)
    for index, metric in enumerate(("within_variance", "alignment")):
        change = views.last_round(views.before_and_after(run, metric)).change
        if not change.empty:
            label, look = metric.replace("_", "-class "), drawing.series_style(index + 2)
            left.plot(change.reindex(moved.index).to_numpy(), label=label, **look)
    left.set_ylabel("relative change (%)")
    for column, label, line, colour in zip(
        moved, ("features", "parameters"), ("o-", "s--"), (COLOURS[6], COLOURS[4]), strict=True
    ):
        right.plot(moved[column].to_numpy(), line, color=colour, label=label)
    right.set_ylabel("normalised L1 distance, pre to post")
    for axes in (left, right):
        drawing.label_ticks(axes.xaxis, moved.index.get_level_values("layer"), slanted=True)
        axes.set_ylim(bottom=0)
        if axes.lines:
            axes.legend()
    return Picture.of(
        figure,
        "change",
        "How the change grows with depth",
        "Left: |post − pre| / (|pre| + |post|). Right: how far aggregation moved each layer's "
        "input and its parameters. Features that move ever further while the parameters do not are "
        "the sign of Cumulative Feature Degradation: each layer passes its damage on to the next.",
    )


def _heat_map(run: Run) -> Picture | None:
    change = views.before_and_after(run, "within_variance").change
    if change.index.get_level_values("round").nunique() < 2:
        return None
    table = change.unstack("round").droplevel("depth")
    figure, (axes,) = drawing.panels(1, _height_for(table))
    drawing.heat_map(axes, table, "relative change (%)")
    axes.set_xlabel("round")
    return Picture.of(
        figure,
        "heat-map",
        "Change by layer and round",
        "The relative change that aggregation made to the within-class variance. Brighter is more.",
    )


def _agreement(run: Run) -> Picture | None:
    rows = run.metrics[run.metrics.metric == "delta"]
    rows = rows[rows["item"].str.endswith("weight")]
    if rows.empty:
        return None
    rows = rows.assign(layer=rows["item"].str.removesuffix(".weight"), value=1 - rows.value)
    depths = run.layers.groupby("layer").depth.first()
    by_layer, by_client = (
        rows.pivot_table(index=index, columns="round", values="value")
        for index in ("layer", "client")
    )
    by_layer = by_layer.reindex(depths.sort_values().index).dropna(how="all")
    if by_layer.empty:
        return None
    figure, all_axes = drawing.panels(2, max(map(_height_for, (by_layer, by_client))))
    for axes, table in zip(all_axes, (by_layer, by_client), strict=True):
        drawing.heat_map(axes, table, "1 − δ")
        axes.set_xlabel("round")
    return Picture.of(
        figure,
        "divergence",
        "How far clients turn from the global model",
        "δ is the cosine between a weight that a client uploads and the global one that the round "
        "began with: by layer as a mean over clients, and by client as a mean over weights. "
        "Brighter is a sharper turn.",
    )


def _confusion(run: Run) -> Picture | None:
    cells = run.metrics[(run.metrics.metric == "confusion") & (run.metrics.split == "test")]
    stages = [stage for stage in ("pre", "post") if (cells.stage == stage).any()]
    if not stages:
        return None
    classes = sorted({*cells["class"], *cells["item"]}, key=natural_order)
    figure, all_axes = drawing.panels(len(stages), 3.9)
    for axes, stage in zip(all_axes, stages, strict=True):
        table = cells[cells.stage == stage].pivot_table(
            index="class", columns="item", values="value"
        )
        table = table.reindex(index=classes, columns=classes).fillna(0)
        drawing.heat_map(
            axes, 100 * table.div(table.sum(axis=1), axis=0), "% of the class", "Blues"
        )
        axes.images[0].set_clim(0, 100)
        axes.set(title=stage, xlabel="predicted", ylabel="true")
    return Picture.of(
        figure,
        "confusion",
        "Which classes are confused",
        "The last round's test samples of all clients. The diagonal is each class's recall.",
    )


def _partition(run: Run) -> Picture | None:
    rows = run.partition[run.partition.split == "train"]
    if rows.empty:
        return None
    table = rows.pivot_table(index="client", columns="class", values="samples", fill_value=0)
    table = table[sorted(table.columns, key=natural_order)]
    figure, (axes,) = drawing.panels(1, _height_for(table))
    drawing.heat_map(axes, table, "training samples", "Blues")
    axes.set_xlabel("class")
    return Picture.of(
        figure, "partition", "Who holds what", "Each client's training samples, by class."
    )


def _height_for(table: pd.DataFrame) -> float:
    return min(5.5, 1.6 + 0.2 * len(table))
