"""Two models side by side, in one call."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fedpeel.analysis.attribution import Attribution, attribute
from fedpeel.analysis.features import FeatureTap
from fedpeel.analysis.layers import layer_distances, layer_parameters, layer_statistics
from fedpeel.analysis.outputs import logits_of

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
    """`pre` and `post`."""
    attribution: Attribution
    """Empty unless it was asked for."""

    def __str__(self) -> str:
        shown = self.frame[[column for pair in _PANELS.values() for column in pair]]
        scores = " → ".join(f"{self.accuracy[stage]:.1%}" for stage in _STAGES)
        return f"{shown.round(3).to_string()}\naccuracy: {scores}"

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
    """Measure two models of one architecture on the first `samples` of a loader's (x, label) pairs.

    Both run in eval mode on the device that `post` is on, and are left as they were. With
    `attribution`, groups of `pre`'s layers are also put into `post`, and the result is scored.
    """
    import pandas as pd

    if pre is post:
        raise ValueError("Both models are the same object: copy.deepcopy it before it changes.")
    if _shapes(pre) != _shapes(post):
        raise ValueError("The models differ in their tensors' names or shapes.")
    device = next(iter(post.state_dict().values())).device
    models, kept, truths = {"pre": pre, "post": post}, [], []
    right = dict.fromkeys(_STAGES, 0)
    with _evaluating(pre), _evaluating(post), FeatureTap(pre) as first, FeatureTap(post) as second:
        for inputs, labels in _batches(loader, samples, device):
            for stage, model in models.items():
                right[stage] += int((logits_of(model(inputs.clone())).argmax(1) == labels).sum())
            truths.append(labels)
            kept += [(inputs, labels)] * attribution
    features = {"pre": first.features(), "post": second.features()}
    if not features["post"]:
        raise ValueError("Nothing to measure: it takes samples, and a model of two layers or more.")
    labels = torch.cat(truths)
    columns = [
        pd.DataFrame(layer_statistics(models[at], features[at], labels)).T.add_suffix(f"_{at}")
        for at in _STAGES
    ]
    sides = ((features[at], layer_parameters(models[at], features[at])) for at in _STAGES)
    columns.append(pd.DataFrame(layer_distances(*next(sides), *next(sides))).T)
    with _evaluating(post):
        restored = attribute(post, pre.state_dict(), kept) if attribution else {}
    frame = pd.concat(columns, axis=1).astype(float).rename_axis("layer")
    return LayerTable(frame, {at: right[at] / len(labels) for at in _STAGES}, restored)


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def _batches(
    loader: Iterable[Any], most: int, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in loader:
        if isinstance(batch, Mapping) and "label" in batch and len(batch) == 2:
            batch = *(batch[key] for key in batch if key != "label"), batch["label"]
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise ValueError("A batch must be (inputs, labels), or a dict of inputs and `label`.")
        yield batch[0][:most].to(device), batch[1][:most].to(device)
        if (most := most - len(batch[1])) <= 0:
            return


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training
