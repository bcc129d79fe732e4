"""`fedpeel export`: save a run's model as ONNX."""

import re
from pathlib import Path

from pydantic import Field

from fedpeel.cli.options import ModelOptions, options_from
from fedpeel.report.display import Display
from fedpeel.trained import SavedRun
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
    gap = export_onnx(classifier_of(SavedRun(folder), options.client), path, options.prepared)
    Display().say(f"Saved: {path}\nonnxruntime's outputs are within {gap:.1g} of torch's.")
