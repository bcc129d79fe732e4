"""`fedpeel evaluate`: score a run's model on other data."""

from itertools import starmap
from pathlib import Path
from typing import Literal

from pydantic import Field

from fedpeel import data
from fedpeel.cli.options import ModelOptions, options_from
from fedpeel.data import DataSettings
from fedpeel.errors import InputError
from fedpeel.metrics import Metric
from fedpeel.report.display import Display
from fedpeel.report.table import Table
from fedpeel.tasks.scores import class_counts, recalls
from fedpeel.text import counted, percent
from fedpeel.trained import SavedRun
from fedpeel.trained.classifier import classifier_of
from fedpeel.trained.evaluate import rows_in, statistics_by_domain, unseen_among

_OF_THE_FILE = ("hidden", "years")
"""The keys that still hold if the data is the run's own."""


class EvaluateOptions(ModelOptions):
    data: DataSettings = Field(examples=["PATH"])
    """The data to score on: anything that `data=` takes in a run."""
    split: Literal["train", "validation", "test", "all"] | None = None
    """The samples to score. Default: the test split, or else all that the run has not seen."""


def evaluate(folder: Path, words: list[str]) -> None:
    if not any(word.startswith("data=") for word in words):
        raise InputError(
            "Name the data to score on: fedpeel evaluate DIR data=PATH",
            code="command.missing-argument",
        )
    options, saved = options_from(words, EvaluateOptions), SavedRun(folder)
    classifier = classifier_of(saved, options.client)
    # New files of the same kind have their label in the same column.
    known = options.data.name in data.DATASETS
    label = options.data.label or (None if known else saved.experiment.data.labels or None)
    recode = options.data.recode or saved.experiment.data.recode
    with Display() as display:
        display.progress("loading the data")
        changes: dict[str, object] = {"label": label, "recode": recode}
        kept = _OF_THE_FILE if options.data.name == saved.experiment.data.name else ()
        for key in {*kept, "align", "ignore"} - options.data.model_fields_set:
            changes[key] = getattr(saved.experiment.data, key)
        if saved.experiment.data.classes == ("all",) and not options.data.classes:
            changes["classes"] = ("all",)
        settings = saved.reading_of(options.data).model_copy(update=changes)
        dataset = data.load_like(settings, saved.preparation, saved.classes)
        split, rows = rows_in(dataset, options.split)
        notes = dataset.notes
        if options.split in (None, "test"):
            rows, notes = unseen_among(saved, dataset, rows)
        scoring = saved.experiment.scoring(saved.classes)
        total, domains = statistics_by_domain(classifier, scoring, dataset, rows)
        which = counted(len(rows), "sample" if split == "all" else f"{split} sample")
        facts = {"model": options.client or "global", "data": f"{settings.name}: {which}"}
        display.outline(facts, notes)
        scores = [
            [name, f"{sums['samples']:,}", *starmap(_cell, scoring.metrics(sums).items())]
            for name, sums in [("all", total), *domains.items()]
        ]
        header = ["domain", "samples", *scoring.metrics(total)]
        display.say("\n" + Table("", header, scores).plain())
        if "confusion" in total:
            sizes = class_counts(total)[1]
            by_class = [
                [saved.classes[at], f"{sizes[at]:,.0f}", percent(recall)]
                for at, recall in recalls(total).items()
            ]
            display.say("\n" + Table("", ["class", "samples", "recall"], by_class).plain())


def _cell(metric: str, score: float | None) -> str:
    return Metric(metric).text(score)
