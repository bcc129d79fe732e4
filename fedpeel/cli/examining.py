"""`fedpeel probe` and `fedpeel landscape`, which add to a finished run's report."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedpeel.cli.using import ModelOptions, options_from
from fedpeel.data import DataSettings
from fedpeel.errors import InputError
from fedpeel.report.attached import probe_table
from fedpeel.report.display import Display
from fedpeel.report.run_page import write_report
from fedpeel.runs.files import locked
from fedpeel.runs.reader import Run
from fedpeel.settings import Settings
from fedpeel.trained import SavedRun, probing
from fedpeel.trained.landscape import landscape


class ProbeOptions(ModelOptions):
    data: DataSettings | None = None
    labels: tuple[Annotated[float, Field(gt=0, le=1)], ...] = ()
    per_client: bool = False


class LandscapeOptions(Settings):
    points: Annotated[int, Field(ge=3, le=201)] = 15
    samples: Annotated[int, Field(ge=2)] = 512


def probe(folder: Path, words: list[str]) -> None:
    options, saved = options_from(words, ProbeOptions), SavedRun(folder)
    if options.per_client and (options.client or options.data):
        raise InputError("per-client=true takes each client's own model and data: name neither.")
    with locked(saved.path), Display() as display:
        display.progress("probing")
        if options.per_client:
            new = list(probing.own_probes(saved, options.labels or (1,)))
        else:
            shares = options.labels or (1, 0.1, 0.01)
            new = list(probing.pooled_probes(saved, options.client, options.data, shares))
        if not new:
            raise InputError("No client has labelled samples to probe with: use data=PATH.")
        display.say(probe_table(new).plain())
        every = [*(Run(folder).attachment("probes") or ()), *new]
        latest = {(each.data, each.model, each.own_data, each.labels): each for each in every}
        _attach(saved, "probes", list(latest.values()), display)


def draw_landscape(folder: Path, words: list[str]) -> None:
    options, saved = options_from(words, LandscapeOptions), SavedRun(folder)
    with locked(saved.path), Display() as display:

        def progress(done: int, total: int) -> None:
            display.progress(f"point {done + 1} of {total}")

        _attach(
            saved, "landscape", landscape(saved, options.points, options.samples, progress), display
        )


def _attach(saved: SavedRun, name: str, content: Any, display: Display) -> None:
    saved.folder.attach(name, content)
    display.progress("writing the report")
    display.conclude([], write_report(Run(saved.path)))
