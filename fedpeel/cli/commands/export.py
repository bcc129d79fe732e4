"""`fedpeel export`: save a run's model as ONNX, with its model card."""

import re
from pathlib import Path

from pydantic import Field

from fedpeel.cli.options import ModelOptions, options_from
from fedpeel.errors import InputError
from fedpeel.report.display import Display
from fedpeel.runs.files import write_whole
from fedpeel.trained import SavedRun
from fedpeel.trained.card import card_of
from fedpeel.trained.classifier import classifier_of
from fedpeel.trained.export import export as export_onnx


class ExportOptions(ModelOptions):
    out: str | None = Field(None, examples=["FILE.onnx"])
    """The file to write. Default: model.onnx or model-CLIENT.onnx in the run's folder."""
    prepared: bool = False
    """Whether a table's model takes the prepared vector as `input`, and not the raw columns."""


def export(folder: Path, words: list[str]) -> None:
    options = options_from(words, ExportOptions)
    name = re.sub(r"[^\w.-]+", "-", f"model-{options.client}") if options.client else "model"
    path = Path(options.out or folder / f"{name}.onnx")
    saved, card = SavedRun(folder), path.with_name(f"{path.stem}-card.md")
    classifier, text = (
        classifier_of(saved, options.client),
        card_of(saved, options.client, path).encode(),
    )
    if card.exists() and not path.exists() and card.read_bytes() != text:
        raise InputError(
            f"{card} exists already, and may hold your own text. Move it, or choose another `out`.",
            code="export.file-exists",
        )
    gap = export_onnx(classifier, path, options.prepared)
    write_whole(card, text)
    Display().say(
        f"Saved: {path}\nonnxruntime's outputs are within {gap:.1g} of torch's.\n"
        f"Model card: {card}\nIt has places for you to fill in, marked TODO."
    )
