"""`fedpeel predict`: apply a run's model to files."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from pydantic import Field

from fedpeel import data
from fedpeel.cli.options import ModelOptions, options_from
from fedpeel.data import DataSettings, scans
from fedpeel.data.inputs import Sample
from fedpeel.errors import InputError
from fedpeel.runs.files import write_whole
from fedpeel.text import printable
from fedpeel.trained import SavedRun, predictions
from fedpeel.trained.classifier import Classifier, classifier_of

Outputs = Iterator[tuple[list[Sample], torch.Tensor]]


class PredictOptions(ModelOptions):
    out: str | None = Field(None, examples=["FILE.csv"])
    """The file to write, or a folder for a segmentation's masks. Default: standard output."""
    data: DataSettings = DataSettings()
    """Keys such as `data.subset`, which say how to read the inputs."""


def predict(folder: Path, words: list[str]) -> None:
    inputs = [word for word in words if "=" not in word or Path(word).exists()]
    options = options_from([word for word in words if word not in inputs], PredictOptions)
    if not inputs:
        raise InputError(
            "Name the files or folders to predict on: fedpeel predict DIR INPUT ...",
            code="command.missing-argument",
        )
    if options.out and Path(options.out).exists():
        raise InputError(
            f"{options.out} exists already. Remove it, or choose another `out`.",
            code="command.output-exists",
        )
    saved = SavedRun(folder)
    classifier = classifier_of(saved, options.client)
    out = Path(options.out) if options.out else None
    notes: list[str] = []
    outputs = _outputs(classifier, inputs, saved.reading_of(options.data), notes)
    if out and classifier.preparation.target_kind == "mask":
        outputs, out = _saving_masks(classifier, outputs, out), out / "masks.csv"
    chunks = predictions.as_csv(classifier, outputs, notes)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, b"".join(chunks))
        print(f"Saved: {printable(str(options.out))}")
    elif classifier.preparation.target_kind == "mask":
        notes.append("These are each class's shares of the pixels. For the masks, add out=FOLDER.")
    for chunk in chunks:
        sys.stdout.write(chunk.decode())
    for note in notes:
        print(f"warning: {printable(note)}", file=sys.stderr)


def _outputs(
    classifier: Classifier, inputs: list[str], settings: DataSettings, notes: list[str]
) -> Outputs:
    for samples in data.read_inputs(classifier.preparation, inputs, settings, notes):
        with torch.no_grad():
            outputs = classifier(torch.from_numpy(np.stack([each.inputs for each in samples])))
        yield samples, outputs


def _saving_masks(classifier: Classifier, outputs: Outputs, folder: Path) -> Outputs:
    """Save each mask in `folder`, under its input's name, and pass the outputs on."""
    for samples, some in outputs:
        for (name, *_), output in zip(samples, some, strict=True):
            suffix, content = predictions.mask_file(classifier, name, output)
            file = Path(name)
            stem = scans.stem(file) if file.is_file() else re.sub(r"\W+", "-", file.name)
            write_whole(_unused_path(folder, stem.strip("-"), suffix), content)
        yield samples, some


def _unused_path(folder: Path, stem: str, suffix: str) -> Path:
    """Return a path for a new file, with a number after `stem` if that name is taken."""
    path, number = folder / f"{stem}{suffix}", 1
    while path.exists():
        number += 1
        path = folder / f"{stem}-{number}{suffix}"
    return path
