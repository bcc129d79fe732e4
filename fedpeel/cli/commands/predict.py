"""`fedpeel predict`."""

import re
import sys
from collections.abc import Iterator
from itertools import count, filterfalse
from pathlib import Path

import torch

from fedpeel import data
from fedpeel.cli.options import ModelOptions, options_from
from fedpeel.data import DataSettings, scans
from fedpeel.errors import InputError
from fedpeel.runs import tables
from fedpeel.runs.files import write_whole
from fedpeel.text import printable
from fedpeel.trained import SavedRun, predictions
from fedpeel.trained.classifier import Classifier, classifier_of

Outputs = Iterator[tuple[list[str], torch.Tensor]]


class PredictOptions(ModelOptions):
    out: str | None = None
    data: DataSettings = DataSettings()


def predict(folder: Path, words: list[str]) -> None:
    inputs = [word for word in words if "=" not in word or Path(word).exists()]
    options = options_from([word for word in words if word not in inputs], PredictOptions)
    if not inputs:
        raise InputError("Name the files or folders to predict on: fedpeel predict DIR INPUT ...")
    if options.out and Path(options.out).exists():
        raise InputError(f"{options.out} exists already. Remove it, or choose another `out`.")
    classifier, notes = classifier_of(SavedRun(folder), options.client), list[str]()
    columns, out = predictions.header(classifier), Path(options.out) if options.out else None
    outputs = _outputs(classifier, inputs, options.data, notes)
    if out and classifier.preparation.target_kind == "mask":
        outputs, out = _saving_masks(classifier, outputs, out), out / "masks.csv"
    rows = (predictions.rows(classifier, *each) for each in outputs)
    chunks = (
        tables.encode(columns, (dict(zip(columns, row, strict=True)) for row in some), at == 0)
        for at, some in enumerate(rows)
    )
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
    for names, batch in data.read_inputs(classifier.preparation, inputs, settings, notes):
        with torch.no_grad():
            outputs = classifier(torch.from_numpy(batch))
        yield names, outputs


def _saving_masks(classifier: Classifier, outputs: Outputs, folder: Path) -> Outputs:
    """Each is named after its input, with a number where that name is taken."""
    for names, some in outputs:
        for name, output in zip(names, some, strict=True):
            suffix, content = predictions.mask_file(classifier, name, output)
            file = Path(name)
            stem = scans.stem(file) if file.is_file() else re.sub(r"\W+", "-", file.name)
            files = (folder / f"{stem.strip('-')}{f'-{n}' * (n > 1)}{suffix}" for n in count(1))
            write_whole(next(filterfalse(Path.exists, files)), content)
        yield names, some
