"""`fedpeel probe`, which adds to a finished run's report."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedpeel.cli.options import ModelOptions, options_from
from fedpeel.data import DataSettings
from fedpeel.errors import InputError
from fedpeel.report.attached import probe_table
from fedpeel.report.display import Display
from fedpeel.report.run_page import write_report
from fedpeel.runs.files import locked
from fedpeel.runs.reader import Run
from fedpeel.trained import SavedRun
from fedpeel.trained.probe import own_probes, pooled_probes


class ProbeOptions(ModelOptions):
    data: DataSettings | None = None
    labels: tuple[Annotated[float, Field(gt=0, le=1)], ...] = ()
    per_client: bool = False


def probe(folder: Path, words: list[str]) -> None:
    options, saved = options_from(words, ProbeOptions), SavedRun(folder)
    if options.per_client and (options.client or options.data):
        raise InputError("per-client=true takes each client's own model and data: name neither.")
    with locked(saved.path), Display() as display:
        display.progress("probing")
        if options.per_client:
            new = list(own_probes(saved, options.labels or (1,)))
        else:
            shares = options.labels or (1, 0.1, 0.01)
            new = list(pooled_probes(saved, options.client, options.data, shares))
        if not new:
            raise InputError("No client has labelled samples to probe with: use data=PATH.")
        display.say(probe_table(new).plain())
        every = [*(Run(folder).attachment("probes") or ()), *new]
        latest = {(each.data, each.model, each.own_data, each.labels): each for each in every}
        attach(saved, "probes", list(latest.values()), display)


def attach(saved: SavedRun, name: str, content: Any, display: Display) -> None:
    saved.folder.attach(name, content)
    display.progress("writing the report")
    display.conclude([], write_report(Run(saved.path)))
