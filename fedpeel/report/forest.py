"""The forest plot of a table of odds or hazard ratios."""

from matplotlib.ticker import AutoLocator, FuncFormatter, LogLocator, NullFormatter

from fedpeel.report import plots
from fedpeel.report.plots import COLOURS, Picture
from fedpeel.runs.attachments import Listing

_MOST_ROWS, _REACH = 50, 1e3


def forest_plot(listing: Listing, name: str) -> Picture:
    terms = [(row[0], own) for row, own in zip(listing.rows, listing.ratios, strict=True) if own]
    names, values = zip(*terms[:_MOST_ROWS], strict=True)
    ratios, lows, highs = zip(*values, strict=True)
    figure, (axes,) = plots.panels(1, 1.0 + 0.24 * len(names))
    places = range(len(names))
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.hlines(places, lows, highs, color=COLOURS[0])
    axes.plot(ratios, places, "s", color=COLOURS[0], markersize=4)
    low, high = max(1 / _REACH, min(1, *lows)) / 1.1, 1.1 * min(_REACH, max(1, *highs))
    axes.set(xscale="log", xlim=(low, high), ylim=(len(names) - 0.4, -0.6))
    axes.set_xlabel(f"{listing.header[1]}, with its 95% interval")
    axes.set_yticks(places, [plots.shortened(each, 48) for each in names])
    if high / low > 3:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 1e3 else (1,)))
    else:
        axes.xaxis.set_major_locator(AutoLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    caption = "A ratio of 1 means no effect. The table below has the numbers."
    if len(terms) > _MOST_ROWS:
        caption += f" Only the first {_MOST_ROWS} terms are drawn."
    return Picture.of(figure, name, f"{listing.title}: forest plot", caption)
