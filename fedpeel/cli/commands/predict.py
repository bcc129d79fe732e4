"""`fedpeel predict`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fedpeel import data
from fedpeel.cli.options import ModelOptions, options_from
from fedpeel.data import DataSettings
from fedpeel.errors import InputError
from fedpeel.runs import tables
from fedpeel.runs.files import write_whole
from fedpeel.text import printable
from fedpeel.trained import SavedRun
from fedpeel.trained.classifier import Classifier, classifier_of


class PredictOptions(ModelOptions):
    out: str | None = None
    data: DataSettings = DataSettings()


def predict(folder: Path, words: list[str]) -> None:
    inputs = [word for word in words if "=" not in word or Path(word).exists()]
    options = options_from([word for word in words if word not in inputs], PredictOptions)
    if not inputs:
        raise InputError("Name the files or folders to classify: fedpeel predict DIR INPUT ...")
    if options.out and Path(options.out).exists():
        raise InputError(f"{options.out} exists already. Remove it, or choose another `out`.")
    classifier, notes = classifier_of(SavedRun(folder), options.client), list[str]()
    columns = ["input", "class", "probability", *(f"p({name})" for name in classifier.classes)]
    chunks = (
        tables.encode(columns, (dict(zip(columns, row, strict=True)) for row in rows), at == 0)
        for at, rows in enumerate(_predictions(classifier, inputs, options.data, notes))
    )
    if options.out:
        Path(options.out).parent.mkdir(parents=True, exist_ok=True)
        write_whole(Path(options.out), b"".join(chunks))
        print(f"Saved: {printable(options.out)}")
    for chunk in chunks:
        sys.stdout.write(chunk.decode())
    for note in notes:
        print(f"warning: {printable(note)}", file=sys.stderr)


def _predictions(
    classifier: Classifier, inputs: list[str], settings: DataSettings, notes: list[str]
) -> Iterator[list[list[Any]]]:
    for names, batch in data.read_inputs(classifier.preparation, inputs, settings, notes):
        with torch.no_grad():
            shares = classifier(torch.from_numpy(batch)).double().softmax(1)
        top, rounded = shares.argmax(1).tolist(), shares.round(decimals=4).tolist()
        yield [
            [name, classifier.classes[at], each[at], *each]
            for name, at, each in zip(names, top, rounded, strict=True)
        ]
