"""The layer measures of one run. Each figure is left out where there is nothing to put in it."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, MaxNLocator

from fedpeel.report import plots, views
from fedpeel.report.plots import COLOURS, Picture
from fedpeel.runs.reader import Run
from fedpeel.text import listed


def by_depth(run: Run) -> Picture | None:
    titles = {
        "within_variance": "within-class share of variance",
        "alignment": "alignment with the weight",
        "total_variance": "total variance",
    }
    values = {metric: _last(run, metric) for metric in titles}
    values = {metric: frame for metric, frame in values.items() if not frame.empty}
    if not values:
        return None
    figure, all_axes = plots.panels(len(values), 3.4)
    for axes, (metric, frame) in zip(all_axes, values.items(), strict=True):
        plots.pre_and_post(axes, frame[views.stages(run)])
        axes.set_ylabel(titles[metric])
        if metric == "total_variance" and (frame.post > 0).all():
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter())
    all_axes[0].legend()
    return Picture.of(
        figure,
        "layers",
        "Each layer" + " before and after aggregation" * (len(views.stages(run)) > 1),
        "The input of each layer in the last analysed round, as a mean over clients. Good features "
        "gather by class, so their within-class variance falls with depth (the between-class share "
        "is one minus it). Alignment is 1 when a layer reads exactly the directions in which the "
        "class means lie." + _scope(run),
    )


def change(run: Run) -> Picture | None:
    moved = views.last_round(views.distances(run, blocks=True))
    moved = moved.reindex(columns=["feature_normalized_l1", "parameter_normalized_l1"])
    if moved.empty:
        return None
    figure, (left, right) = plots.panels(2)
    for index, metric in enumerate(("within_variance", "alignment")):
        relative = _last(run, metric).change
        if not relative.empty:
            label, look = metric.replace("_", "-class "), plots.series_style(index + 2)
            left.plot(relative.reindex(moved.index).to_numpy(), label=label, **look)
    left.set_ylabel("relative change (%)")
    left.axhline(0, color="#444", lw=0.8)
    for column, label, line, colour in zip(
        moved, ("features", "parameters"), ("o-", "s--"), (COLOURS[6], COLOURS[4]), strict=True
    ):
        right.plot(moved[column].to_numpy(), line, color=colour, label=label)
    right.set_ylabel("normalised L1 distance")
    for axes in (left, right):
        plots.label_ticks(axes.xaxis, moved.index.get_level_values("layer"), slanted=True)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    right.set_ylim(bottom=0)
    return Picture.of(
        figure,
        "change",
        "How the change grows with depth",
        "Left: (post − pre) / (|pre| + |post|). Damage is a rise of the within-class variance or a "
        "fall of the alignment, and the opposite is a gain. Right: how far aggregation moved "
        "each layer's "
        "input and its parameters. Features that move ever further while the parameters do not are "
        "the sign of Cumulative Feature Degradation: each layer passes its damage on to the next.",
    )


def heat_map(run: Run) -> Picture | None:
    relative = views.before_and_after(run, "within_variance", blocks=True).change
    if relative.index.get_level_values("round").nunique() < 2:
        return None
    table = relative.unstack("round").droplevel("depth")
    figure, (axes,) = plots.panels(1, plots.height_for(table))
    plots.heat_map(axes, table, "relative change (%)", plots.SIGNED)
    _label_rounds(axes, run, table)
    return Picture.of(
        figure,
        "heat-map",
        "Change by layer and round",
        "The relative change that aggregation made to the within-class variance. Red is a rise, "
        "which is damage, and blue is a gain.",
    )


def agreement(run: Run) -> Picture | None:
    rows = run.metrics[run.metrics.metric == "delta"]
    rows = rows[rows["item"].str.endswith("weight")]
    if rows.empty:
        return None
    rows = rows.assign(layer=rows["item"].str.removesuffix(".weight"), value=1 - rows.value)
    depths = run.layers.groupby("layer").depth.first()
    # Uploads have the shared module's names, and that may be a part of the analysed model.
    if len(depths) and not rows.layer.isin(depths.index).any():
        depths = depths.groupby(depths.index.str.partition(".").get_level_values(2)).min()
    by_layer, by_client = (
        rows.pivot_table(index=index, columns="round", values="value")
        for index in ("layer", "client")
    )
    if not depths.empty:  # data without labels has no layer analysis to give the order
        by_layer = by_layer.reindex(depths.sort_values().index).dropna(how="all")
    if by_layer.empty:
        return None
    figure, all_axes = plots.panels(2, max(map(plots.height_for, (by_layer, by_client))))
    for axes, table in zip(all_axes, (by_layer, by_client), strict=True):
        plots.heat_map(axes, table, "1 − δ")
        _label_rounds(axes, run, table)
    return Picture.of(
        figure,
        "divergence",
        "How far clients turn from the global model",
        "δ is the cosine between a weight that a client uploads and the global one that the round "
        "began with: by layer as a mean over clients, and by client as a mean over weights. "
        "Brighter is a sharper turn.",
    )


def correlation(run: Run) -> Picture | None:
    points, metric = views.degradation_and_loss(run), views.studied_metric(run)
    if (strength := views.correlation(points)) is None:
        return None
    figure, (axes,) = plots.panels(1)
    rounds = points.index.get_level_values("round")
    dots = axes.scatter(points.change, points.lost, c=rounds, s=16, rasterized=len(points) > 2000)
    figure.colorbar(dots, ax=axes, label="round", ticks=MaxNLocator(integer=True))
    axes.set(
        xlabel="relative change of within-class variance at the last layer (%)",
        ylabel=f"{metric} lost (points)",
    )
    return Picture.of(
        figure,
        "correlation",
        f"Degradation against {metric} lost",
        f"Each dot is one client in one round. Pearson's r is {strength:.2f}: near 1, the layer "
        f"measure follows the loss of {metric}. Both usually shrink over the rounds, which by "
        "itself makes them correlate.",
    )


def _last(run: Run, metric: str) -> pd.DataFrame:
    return views.last_round(views.before_and_after(run, metric, blocks=True))


def _scope(run: Run) -> str:
    if chosen := run.settings.get("analysis", {}).get("layers"):
        return f" Only {listed(chosen)} is analysed, as analysis.layers asks."
    blocks = (
        " The network is shown by the input of each block, and the explorer below has every layer."
    )
    first = " The network's first layer has no point, since its input is the data."
    return first + blocks * (views.block_names(run) is not None)


def _label_rounds(axes: Axes, run: Run, table: pd.DataFrame) -> None:
    warm = int((table.columns <= views.warm_up(run)).sum())
    axes.set_xlabel("round" + " (left of the line: warm-up, as FedAvg)" * bool(warm))
    if warm:
        axes.axvline(warm - 0.5, color=COLOURS[4], lw=3)
