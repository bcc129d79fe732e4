"""A run's scores, data and cost. Each figure is left out where there is nothing to put in it."""

import numpy as np
from matplotlib.ticker import FuncFormatter

from fedpeel.report import plots, views
from fedpeel.report.plots import COLOURS, STAGE_COLOURS, Picture
from fedpeel.runs.reader import Run
from fedpeel.text import natural_order, quantity


def scores(run: Run) -> Picture | None:
    metric = views.metric_of(run)
    tested = 100 * views.pooled(run, metric)
    loss = run.metrics[(run.metrics.metric == "loss") & (run.metrics.split == "train")]
    if loss.empty:
        return None
    figure, all_axes = plots.panels(1 if tested.empty else 2)
    left, size = all_axes[0], 4 if len(tested) <= 50 else 2
    if "global" in tested and tested["global"].equals(tested.get("post")):
        tested = tested.drop(columns="global")
    if views.aggregates_nothing(run) and not tested.empty:
        left.plot(tested.post, "o-", color=COLOURS[0], ms=size)
    elif not tested.empty:
        # Pre comes a moment before post, so that the line through both shows each drop.
        moments = {"pre": tested.index - 0.25, "post": tested.index, "global": tested.index}
        teeth = tested.reindex(columns=["pre", "post"]).to_numpy().ravel()
        left.plot(
            np.column_stack([moments["pre"], moments["post"]]).ravel(), teeth, color="#bbb", lw=1
        )
        for stage, marker in zip(STAGE_COLOURS, "osD", strict=True):
            if stage in tested:
                colour = STAGE_COLOURS[stage]
                left.plot(moments[stage], tested[stage], marker, color=colour, label=stage, ms=size)
        left.legend()
    left.set_ylabel(f"test {metric} (%)")
    all_axes[-1].plot(loss["round"], loss.value, "o-", color="#444", ms=size / 2)
    all_axes[-1].set_ylabel("training loss")
    for axes in all_axes:
        plots.count_rounds(axes)
    caption = (
        "Pre is each client's model after local training, and post is its model once the aggregate "
        "has reached it. Both are scored on the same held-out samples, so each fall from pre to "
        "post is the work of aggregation. The global model is drawn where it differs from post."
    )
    if tested.empty or views.aggregates_nothing(run):
        caption = "Each client's own model after each round, pooled over the clients that trained."
    return Picture.of(figure, "scores", "Scores by round", caption)


def confusion(run: Run) -> Picture | None:
    cells = run.metrics[(run.metrics.metric == "confusion") & (run.metrics.split == "test")]
    stages = [stage for stage in views.stages(run) if (cells.stage == stage).any()]
    if not stages:
        return None
    classes = sorted({*cells["class"], *cells["item"]}, key=natural_order)
    figure, all_axes = plots.panels(len(stages), 3.9)
    for axes, stage in zip(all_axes, stages, strict=True):
        table = cells[cells.stage == stage].pivot_table(
            index="class", columns="item", values="value"
        )
        table = table.reindex(index=classes, columns=classes).fillna(0)
        plots.heat_map(axes, 100 * table.div(table.sum(axis=1), axis=0), "% of the class", "Blues")
        axes.images[0].set_clim(0, 100)
        axes.set(title=stage, xlabel="predicted", ylabel="true")
    return Picture.of(
        figure,
        "confusion",
        "Which classes are confused",
        "The last round's test samples of all clients. The diagonal is each class's recall.",
    )


def partition(run: Run) -> Picture | None:
    rows = run.partition[run.partition.split == "train"]
    if rows.empty:
        return None
    rows = rows.assign(**{"class": rows["class"].replace("", "(no label)")})
    table = rows.pivot_table(index="client", columns="class", values="samples", fill_value=0)
    table = table[sorted(table.columns, key=natural_order)]
    figure, (axes,) = plots.panels(1, plots.height_for(table))
    plots.heat_map(axes, table, "training samples", "Blues")
    axes.set_xlabel("class")
    return Picture.of(
        figure, "partition", "Who holds what", "Each client's training samples, by class."
    )


def cost(run: Run) -> Picture | None:
    if run.clients.empty:
        return None
    figure, (left, right) = plots.panels(2, 3.0)
    sent = run.clients.groupby("round")[["bytes_up", "bytes_down"]].sum().cumsum()
    for index, (column, line) in enumerate(zip(sent, ("-", "--"), strict=True)):
        look = plots.series_style(index + 2)
        look["markevery"] = 1 + len(sent) // 15
        left.plot(sent[column], ls=line, label=column.removeprefix("bytes_"), **look)
    left.yaxis.set_major_formatter(FuncFormatter(lambda value, _: quantity(value, "B")))
    left.set(ylabel="traffic so far", ylim=(0, 1.05 * sent.max(axis=None) or 10))
    left.legend()
    plots.count_rounds(left)
    seconds = run.clients[run.clients.status == "ok"].groupby("client").seconds.mean()
    right.bar(range(len(seconds)), seconds, color=COLOURS[5])
    plots.label_ticks(right.xaxis, list(seconds.index), slanted=True)
    right.set_ylabel("seconds a round")
    return Picture.of(
        figure,
        "cost",
        "What it cost",
        "Left: the method's own bytes, without measurements. Right: each client's mean time in "
        "training. With a worker for each client, the tallest bar sets the pace of a round.",
    )
