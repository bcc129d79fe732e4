"""`fedpeel predict`, `evaluate` and `export`."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from fedpeel import data
from fedpeel.data import DataSettings
from fedpeel.errors import InputError
from fedpeel.experiment import gather
from fedpeel.report.display import Display
from fedpeel.report.table import Table
from fedpeel.runs import tables
from fedpeel.runs.files import write_whole
from fedpeel.settings import Settings, sources
from fedpeel.text import counted, percent, printable
from fedpeel.trained import SavedRun, evaluating, exporting
from fedpeel.trained.classifier import Classifier, classifier_of


class ModelOptions(Settings):
    client: str | None = None


class ExportOptions(ModelOptions):
    out: str | None = None


class PredictOptions(ExportOptions):
    data: DataSettings = DataSettings()


class EvaluateOptions(ModelOptions):
    data: DataSettings
    split: Literal["train", "validation", "test", "all"] | None = None


S = TypeVar("S", bound=Settings)


def options_from(words: list[str], kind: type[S]) -> S:
    flat = gather(
        None, sources.parse_words(word for word in words if not word.startswith("client="))
    )
    # A client's name is text, even if it looks like a number or holds a comma.
    flat |= dict(word.split("=", 1) for word in words if word.startswith("client="))
    return kind.from_table(sources.nest(flat))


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


def evaluate(folder: Path, words: list[str]) -> None:
    if not any(word.startswith("data=") for word in words):
        raise InputError("Name the data to score on: fedpeel evaluate DIR data=PATH")
    options, saved = options_from(words, EvaluateOptions), SavedRun(folder)
    classifier = classifier_of(saved, options.client)
    # New files of the same kind have their label in the same column.
    known = options.data.name in data.DATASETS
    label = options.data.label or (None if known else saved.experiment.data.label)
    with Display() as display:
        display.progress("loading the data")
        settings = options.data.model_copy(update={"label": label})
        dataset = data.load_like(settings, saved.preparation, saved.classes)
        split, rows = evaluating.rows_in(dataset, options.split)
        total, domains = evaluating.counts_by_domain(classifier, dataset, rows)
        which = counted(len(rows), "sample" if split == "all" else f"{split} sample")
        facts = {"model": options.client or "global", "data": f"{settings.name}: {which}"}
        display.outline(facts, dataset.notes)
        scores = [
            [name, f"{counts.confusion.sum():,}", *map(percent, counts.scores().values())]
            for name, counts in [("all", total), *domains.items()]
        ]
        recalls = [
            [saved.classes[at], f"{total.confusion[at].sum():,}", percent(recall)]
            for at, recall in total.recalls().items()
        ]
        display.say("\n" + Table("", ["domain", "samples", *total.scores()], scores).plain())
        display.say("\n" + Table("", ["class", "samples", "recall"], recalls).plain())


def export(folder: Path, words: list[str]) -> None:
    options = options_from(words, ExportOptions)
    name = re.sub(r"[^\w.-]+", "-", "-".join(filter(None, ["model", options.client])))
    path = Path(options.out or folder / f"{name}.onnx")
    gap = exporting.export(classifier_of(SavedRun(folder), options.client), path)
    Display().say(f"Saved: {path}\nonnxruntime's probabilities are within {gap:.1g} of torch's.")
