"""`fedpeel probe`, which adds to a finished run's report."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from fedpeel.analysis.descent import EPOCHS
from fedpeel.cli.options import ModelOptions, options_from
from fedpeel.data import DataSettings
from fedpeel.errors import InputError
from fedpeel.report.attached import probe_table
from fedpeel.report.display import Display
from fedpeel.report.run_page import write_report
from fedpeel.runs.files import locked
from fedpeel.runs.reader import Run
from fedpeel.trained import SavedRun
from fedpeel.trained.probe import Prober
from fedpeel.trained.protocols import Protocol


class ProbeOptions(ModelOptions):
    data: DataSettings | None = None
    labels: tuple[Annotated[float, Field(gt=0, le=1)], ...] = ()
    per_client: bool = False
    common_test: bool = False
    protocol: Literal["standard", "l-dawa"] = "standard"
    fine_tune: bool = False
    epochs: PositiveInt = EPOCHS

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.per_client and (self.client or self.data):
            raise ValueError(
                "per-client=true takes each client's own model and data: name neither."
            )
        if self.common_test and not self.per_client:
            raise ValueError(
                "common-test=true is for per-client=true: other probes have one anyway."
            )
        if self.epochs != EPOCHS and not self.chosen().title:
            raise ValueError(
                "`epochs` is for protocol=l-dawa or fine-tune=true: give one of those."
            )
        return self

    def chosen(self) -> Protocol:
        return Protocol.named(self.protocol, fine_tune=self.fine_tune, epochs=self.epochs)


def probe(folder: Path, words: list[str]) -> None:
    options, saved = options_from(words, ProbeOptions), SavedRun(folder)
    usual = (1,) if options.per_client else (0.1, 0.01) if options.fine_tune else (1, 0.1, 0.01)
    prober = Prober(saved, options.labels or usual, options.chosen())
    with locked(saved.path), Display() as display:
        display.progress("probing")
        if options.per_client:
            new = list(prober.by_client(options.common_test))
        else:
            new = list(prober.pooled(options.client, options.data))
        if not new:
            raise InputError("No client has labelled samples to probe with: use data=PATH.")
        display.say(probe_table(new).plain())
        every = [*(Run(folder).attachment("probes") or ()), *new]
        results = {"samples", "accuracy", "untrained"}
        latest = {each.model_dump_json(exclude=results): each for each in every}
        attach(saved, "probes", list(latest.values()), display)


def attach(saved: SavedRun, name: str, content: Any, display: Display) -> None:
    saved.folder.attach(name, content)
    display.progress("writing the report")
    display.conclude([], write_report(Run(saved.path)))
