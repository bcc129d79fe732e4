"""Two models side by side, in one call."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fedpeel.analysis import causes
from fedpeel.analysis.attribution import Attribution, attribute
from fedpeel.analysis.features import FeatureTap
from fedpeel.analysis.layers import LayerValues, layer_distances, layer_parameters, layer_statistics
from fedpeel.analysis.loaders import Batch, classes_of, predictions, sample_of
from fedpeel.analysis.paired import Discordant

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_STAGES = ("pre", "post")
_PANELS = {
    "within-class share of variance": ("within_variance_pre", "within_variance_post"),
    "alignment": ("alignment_pre", "alignment_post"),
    "normalised L1 distance": ("feature_normalized_l1", "parameter_normalized_l1"),
}


@dataclass(frozen=True)
class LayerTable:
    """The layer measures of two models, side by side."""

    frame: "pd.DataFrame"
    """A row for each layer, from input to head, and a column for each measure."""
    accuracy: dict[str, float]
    """`pre` and `post`. NaN where the labels are no classes."""
    attribution: Attribution
    """Empty unless it was asked for."""
    interval: tuple[float, float] | None = None
    """The 95% interval of post − pre accuracy, paired by sample."""
    causes: list[str] = field(default_factory=list)
    """With `attribution`: the part that recovers most of a loss, and any that are level with it."""

    def __str__(self) -> str:
        shown = self.frame[[column for pair in _PANELS.values() for column in pair]]
        lines = [shown.round(3).to_string()]
        if self.interval:
            scores = " → ".join(f"{self.accuracy[stage]:.1%}" for stage in _STAGES)
            low, high = (f"{100 * each:+.1f}" for each in self.interval)
            lines.append(f"accuracy: {scores} (95% interval of the change: {low} to {high} points)")
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the main measures by depth. The path's suffix, such as .pdf, picks the format."""
        from matplotlib.figure import Figure

        figure, step = Figure((11, 3.6), layout="constrained"), 1 + len(self.frame) // 16
        for axes, (title, columns) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
            for column, line, colour in zip(
                columns, ("o-", "s--"), ("#0072B2", "#D55E00"), strict=True
            ):
                label = column.split("_")[-1 if column.endswith(_STAGES) else 0]
                axes.plot(self.frame[column].to_numpy(), line, color=colour, label=label, ms=4)
            places = range(0, len(self.frame), step)
            axes.set_xticks(places, self.frame.index[::step], rotation=45, ha="right", fontsize=8)
            axes.set_ylabel(title)
            axes.legend(frameon=False)
        if path is not None:
            figure.savefig(path)
        return figure


@torch.no_grad()
def compare(
    pre: nn.Module,
    post: nn.Module,
    loader: Iterable[Any],
    *,
    samples: int = 512,
    attribution: bool = False,
) -> LayerTable:
    """Measure two models of one architecture on `samples` drawn from a loader's (x, label) pairs.

    Both run in eval mode, each on its own device, and are left as they were. With
    `attribution`, groups of `pre`'s layers are also put into `post`, and the result is scored.
    """
    import pandas as pd

    if pre is post:
        raise ValueError("Both models are the same object: copy.deepcopy it before it changes.")
    if _shapes(pre) != _shapes(post):
        raise ValueError("The models differ in their tensors' names or shapes.")
    models, batches = {"pre": pre, "post": post}, sample_of(loader, samples)
    outputs, features = {}, {}
    for stage, model in models.items():
        with _evaluating(model), FeatureTap(model) as tap:
            outputs[stage] = [batch.through(model) for batch in batches]
        features[stage] = {layer: fed.cpu() for layer, fed in tap.features().items()}
    if not features["post"]:
        raise ValueError("Nothing to measure: it takes samples, and a model of two layers or more.")
    if missing := tap.left_out():
        warnings.warn(f"These layers are not analysed: {', '.join(missing)}.", stacklevel=3)
    labels = _classes(batches, outputs["post"])
    parameters = {
        at: {name: each.cpu() for name, each in layer_parameters(models[at], features[at]).items()}
        for at in _STAGES
    }
    columns = [
        pd.DataFrame(_statistics(models[at], features[at], labels)).T.add_suffix(f"_{at}")
        for at in _STAGES
    ]
    sides = (each[at] for at in _STAGES for each in (features, parameters))
    columns.append(pd.DataFrame(layer_distances(*sides)).T)
    frame = pd.concat(columns, axis=1).astype(float).rename_axis("layer")
    if labels is None:
        return LayerTable(frame, dict.fromkeys(_STAGES, math.nan), {})

    def right(scores: Iterable[Tensor]) -> Tensor:
        return predictions(torch.cat(list(scores))) == labels

    before, after = (right(outputs[at]) for at in _STAGES)
    change = Discordant(int((after > before).sum()), int((after < before).sum()), len(labels))
    accuracy = {"pre": int(before.sum()) / len(labels), "post": int(after.sum()) / len(labels)}
    if not attribution:
        return LayerTable(frame, accuracy, {}, change.interval())
    with _evaluating(post):
        found = attribute(post, pre.state_dict(), lambda: right(b.through(post) for b in batches))
    named = [found.names[at][1] for at in causes.largest(found)]
    return LayerTable(frame, accuracy, found.accuracies(), change.interval(), named)


def _classes(batches: list[Batch], outputs: list[Tensor]) -> Tensor | None:
    pairs = zip(batches, outputs, strict=True)
    shapes = {(batch.labels.shape[1:], own.shape[1:]) for batch, own in pairs}
    labels = torch.cat([batch.labels for batch in batches]) if len(shapes) == 1 else None
    if labels is None or (classes := classes_of(labels, outputs[0])) is None:
        warnings.warn(
            "The labels are not one class for each sample, among the model's scores. So there is "
            "no accuracy, and no measure that needs classes.",
            stacklevel=4,
        )
        return None
    return classes


def _statistics(
    model: nn.Module, features: dict[str, Tensor], labels: Tensor | None
) -> LayerValues:
    if labels is not None:
        return layer_statistics(model, features, labels)
    one_class = torch.zeros(len(next(iter(features.values()))))
    values = layer_statistics(model, features, one_class)
    return {layer: own | {"alignment": None} for layer, own in values.items()}


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training
