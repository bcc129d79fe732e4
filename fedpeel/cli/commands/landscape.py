"""`fedpeel landscape`: add a plot of the loss surface to a finished run's report."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from fedpeel.cli.commands.probe import attach
from fedpeel.cli.options import options_from
from fedpeel.config import Settings
from fedpeel.report.display import Display
from fedpeel.runs.files import locked
from fedpeel.trained import SavedRun
from fedpeel.trained.landscape import landscape as loss_landscape


class LandscapeOptions(Settings):
    points: Annotated[int, Field(ge=3, le=201)] = 15
    """The number of points along each side of the grid."""
    samples: Annotated[int, Field(ge=2)] = 512
    """The number of samples that the loss is computed on at each point."""


def landscape(folder: Path, words: list[str]) -> None:
    options, saved = options_from(words, LandscapeOptions), SavedRun(folder)
    with locked(saved.path), Display() as display:

        def progress(done: int, total: int) -> None:
            display.progress(f"point {done + 1} of {total}")

        surface = loss_landscape(saved, options.points, options.samples, progress)
        attach(saved, "landscape", surface, display)
