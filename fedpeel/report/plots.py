"""The style and the building blocks that all figures share."""

import io
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's colours, which stay apart under every common colour blindness, and three more.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#999999", "#882255", "#332288"),
)
STAGE_COLOURS = dict(zip(("pre", "post", "global"), COLOURS, strict=False))
SIGNED = "RdBu_r"
_MARKERS = "osD^vPX"
_MOST_TICKS, _LONG = 25, 24
_NUMBERED = re.compile(r"^(.*?)(\d*)$", re.S)
_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "font.family": ["sans-serif", "DejaVu Sans"],
    "font.size": 9,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",  # text stays text, in any script
    "svg.hashsalt": "fedpeel",
    "text.parse_math": False,  # a name with $ in it is not a formula
    "text.usetex": False,
}
_NOT_XML = re.compile(rb"\xef\xbf[\xbe\xbf]")  # U+FFFE and U+FFFF


@dataclass(frozen=True)
class Picture:
    """A rendered figure, with its title and caption."""

    name: str
    """The name of its files in figures/, without a suffix."""
    title: str
    caption: str
    svg: bytes
    pdf: bytes
    csv: bytes = b""
    """The points that it shows, for those who draw it themselves."""

    @classmethod
    def of(cls, figure: Figure, name: str, title: str, caption: str) -> "Picture":
        svg, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        figure.set_layout_engine(None)  # keep the layout, which takes most of the time
        # PDFs get a Times-like font, as papers have. Embedding matplotlib's usual font would take
        # as long as drawing the figure.
        with mpl.rc_context({"font.sans-serif": ["STIXGeneral"]}):
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        return cls(
            name, title, caption, _NOT_XML.sub("\ufffd".encode(), svg.getvalue()), pdf.getvalue()
        )


@contextmanager
def style() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the reader's fonts draw them
        yield


def panels(count: int, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    """Return a figure with one row of panels, and those panels."""
    figure = Figure(figsize=(9, height), layout=ConstrainedLayoutEngine(wspace=0.06))
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def grid(rows: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    """Return a figure with rows of panels, each row `height` inches high, and those panels."""
    figure = Figure(figsize=(9, rows * height + 0.4), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def height_for(table: pd.DataFrame) -> float:
    return min(5.5, 1.6 + 0.2 * len(table))


def pre_and_post(axes: Axes, by_layer: pd.DataFrame) -> None:
    """Plot the table's columns `pre` and `post` against its layers."""
    for stage, line in (("pre", "o-"), ("post", "s--")):
        if stage in by_layer:
            size = 4 if len(by_layer) < 30 else 2
            axes.plot(
                by_layer[stage].to_numpy(), line, color=STAGE_COLOURS[stage], label=stage, ms=size
            )
    label_ticks(axes.xaxis, by_layer.index.get_level_values("layer"), slanted=True)


def series_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def label_ticks(
    axis: Any, names: Sequence[object], slanted: bool = False, most: int = _MOST_TICKS
) -> None:
    """Label the positions 0, 1, ... with the names, skipping some if there are too many."""
    # Slanted names need more room, which the panels of a row have to share.
    most = 32 // axis.axes.get_gridspec().ncols if slanted else most
    places = range(len(names) - 1, -1, -max(1, math.ceil(len(names) / most)))[::-1]
    labels = abbreviated(list(map(str, names)))[places.start :: places.step]
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axis.set_ticks(places, labels, **slant)


def abbreviated(names: list[str]) -> list[str]:
    """Shorten long dotted names by dropping the words that most of them share. Numbers stay."""
    if not any(len(name) > _LONG and "." in name for name in names):
        return list(map(shortened, names))
    parts = [[_NUMBERED.findall(part)[0] for part in name.split(".")] for name in names]
    uses = Counter(word for own in parts for word in {word for word, _ in own})
    kept = (
        [number if uses[word] > 0.6 * len(names) else word + number for word, number in own]
        for own in parts
    )
    brief = [".".join(filter(None, own)) or name for own, name in zip(kept, names, strict=True)]
    brief = [f"block {own}" if own.isdecimal() else own for own in brief]
    return list(map(shortened, brief if len(set(brief)) == len(set(names)) else names))


def shortened(name: str, most: int = 24) -> str:
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def count_rounds(axes: Axes) -> None:
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def shade_warm_up(axes: Axes, rounds: int) -> None:
    if rounds:
        axes.axvspan(0.5, rounds + 0.5, color="#eee", zorder=0, label="warm-up (FedAvg)")


def span(counts: "pd.Series[int]") -> str:
    """Return the range of the counts, as in "2 to 5", or one number if all are equal."""
    return " to ".join(dict.fromkeys(f"{each:,}" for each in (counts.min(), counts.max())))


def legend_below(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    # The labels are passed explicitly, or matplotlib would skip one that starts with `_`.
    labels = [shortened(name, 48) for name in names]
    columns = max(1, min(10, 110 // (8 + max(map(len, labels)))))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def heat_map(axes: Axes, values: pd.DataFrame, unit: str, colours: str = "viridis") -> None:
    """Draw a table as a heat map with a colour bar. With the colours `SIGNED`, 0 is white."""
    norm = CenteredNorm() if colours == SIGNED else Normalize(vmin=0)
    image = axes.imshow(values, aspect="auto", cmap=colours, norm=norm, interpolation="none")
    axes.grid(visible=False)
    if max(values.shape) <= _MOST_TICKS:  # lines between the cells
        rows, columns = values.shape
        axes.hlines(np.arange(1, rows) - 0.5, -0.5, columns - 0.5, color="white", lw=1)
        axes.vlines(np.arange(1, columns) - 0.5, -0.5, rows - 0.5, color="white", lw=1)
    long_names = any(len(str(name)) > 3 for name in values.columns)
    label_ticks(axes.xaxis, list(values.columns), slanted=long_names)
    label_ticks(axes.yaxis, list(values.index))
    axes.figure.colorbar(image, ax=axes, label=unit)
