"""A run's scores, data and cost. Each figure is left out where there is nothing to put in it."""

import numpy as np
from matplotlib.ticker import FuncFormatter

from fedpeel.report import plots, views
from fedpeel.report.plots import COLOURS, STAGE_COLOURS, Picture
from fedpeel.runs.reader import Run
from fedpeel.runs.results import POST_OF_TRAINED
from fedpeel.text import natural_order, quantity

_MOST_CLASSES = 100


def scores(run: Run) -> Picture | None:
    metric = views.metric_of(run)
    tested = metric.factor * views.pooled(run, metric)
    loss = run.metrics[(run.metrics.metric == "loss") & (run.metrics.split == "train")]
    loss = loss.dropna(subset="value")  # DP-SGD reports none
    if loss.empty and tested.empty:
        return None
    figure, all_axes = plots.panels(1 if tested.empty or loss.empty else 2)
    left, size = all_axes[0], 4 if len(tested) <= 50 else 2
    covered, everybody = views.coverage(run), views.tested_clients(run)
    pair, some = views.paired(tested), (covered.pre < everybody).any()
    whole = tested.reindex(columns=["post"]).post[covered.post == everybody]
    if "global" in tested and tested["global"].equals(tested.get("post")):
        tested = tested.drop(columns="global")
    if views.aggregates_nothing(run) and not tested.empty:
        left.plot(pair.post, "o-", color=COLOURS[0], ms=size, label="those that trained")
    elif not tested.empty:
        # Pre comes a moment before post, so that the line through both shows each drop.
        moments = {"pre": tested.index - 0.25, "post": tested.index, "global": tested.index}
        teeth = pair.to_numpy().ravel()
        left.plot(
            np.column_stack([moments["pre"], moments["post"]]).ravel(), teeth, color="#bbb", lw=1
        )
        shown = pair.join(tested.get("global")) if "global" in tested and not some else pair
        for (stage, values), marker in zip(shown.items(), "osD", strict=False):
            label, colour = stage + ", those that trained" * bool(some), STAGE_COLOURS[stage]
            left.plot(moments[stage], values, marker, color=colour, label=label, ms=size)
    if some and len(whole):
        left.plot(whole, "*-", color="black", lw=1, ms=2 * size, label="post, all clients")
        if "global" in tested:
            overall, colour = tested["global"][whole.index], STAGE_COLOURS["global"]
            left.plot(overall, "D", color=colour, ms=size, label="global, all clients")
    if not tested.empty:
        plots.shade_warm_up(left, views.warm_up(run))
        if some or not views.aggregates_nothing(run):
            left.legend()
    left.set_ylabel(f"test {metric.label}")
    if not loss.empty:
        all_axes[-1].plot(loss["round"], loss.value, "o-", color="#444", ms=size / 2)
        all_axes[-1].set_ylabel("training loss")
    for axes in all_axes:
        plots.count_rounds(axes)
    caption = (
        "Pre is each client's model after local training, and post is its model once the aggregate "
        "has reached it. Both are scored on the same held-out samples, so each step from pre to "
        "post is the work of aggregation. The global model is drawn where it differs from post."
    )
    if tested.empty or views.aggregates_nothing(run):
        caption = "Each client's own model after each round, pooled over the clients."
    if some:
        caption += (
            f" A round's own clients are {plots.span(covered.pre)} of the {everybody:,}, and "
            "differ "
            "from round to round. The stars cover all: evaluate.all-clients=true gives one for "
            "each round."
        )
    return Picture.of(figure, "scores", "Scores by round", caption)


def confusion(run: Run) -> Picture | None:
    cells = run.metrics[(run.metrics.metric == "confusion") & (run.metrics.split == "test")]
    wanted = ["pre", POST_OF_TRAINED, "post"] if len(views.stages(run)) > 1 else ["post"]
    stages = [stage for stage in wanted if (cells.stage == stage).any()]
    if not stages:
        return None
    classes = sorted({*cells["class"], *cells["item"]}, key=natural_order)
    shown, titles = classes, {stage: stage for stage in stages}
    if len(classes) > _MOST_CLASSES:
        wrong = cells[(cells.stage == "post") & (cells["class"] != cells["item"])]
        pairs = wrong.nlargest(_MOST_CLASSES, "value")[["class", "item"]].to_numpy().ravel()
        shown = sorted(list(dict.fromkeys([*pairs, *classes]))[:_MOST_CLASSES], key=natural_order)
    if POST_OF_TRAINED in stages:
        titles = {"pre": "pre, those that trained", POST_OF_TRAINED: "post, those that trained"}
        titles["post"] = "post, all clients"
    figure, all_axes = plots.panels(len(stages), 3.9 if len(stages) < 3 else 2.8)
    for axes, stage in zip(all_axes, stages, strict=True):
        own = cells[cells.stage == stage]
        own = own.assign(value=100 * own.value / own.groupby("class").value.transform("sum"))
        own = own[own["class"].isin(shown) & own["item"].isin(shown)]
        table = own.pivot_table(index="class", columns="item", values="value")
        plots.heat_map(
            axes, table.reindex(index=shown, columns=shown).fillna(0), "% of the class", "Blues"
        )
        axes.images[0].set_clim(0, 100)
        axes.set(title=titles[stage], xlabel="predicted", ylabel="true")
    return Picture.of(
        figure,
        "confusion",
        "Which classes are confused",
        "The last round's test samples. The diagonal is each class's recall."
        + f" These are the {len(shown)} most confused of {len(classes):,} classes."
        * (shown != classes),
    )


def partition(run: Run) -> Picture | None:
    rows = run.partition[run.partition.split == "train"]
    target, deployed = views.target_of(run), views.is_deployed(run)
    if rows.empty or (target == "numbers" and deployed):  # each site has its own quintiles
        return None
    rows = rows.assign(**{"class": rows["class"].replace("", "(no label)")})
    table = rows.pivot_table(index="client", columns="class", values="samples", fill_value=0)
    table = table[sorted(table.columns, key=natural_order)]
    figure, (axes,) = plots.panels(1, plots.height_for(table))
    plots.heat_map(axes, table, "training samples", "Blues")
    word = "largest class but the background" if target == "mask" else views.class_word(run)
    axes.set_xlabel(word)
    caption = f"Each client's training samples, by {word}."
    return Picture.of(figure, "partition", "Who holds what", caption)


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
