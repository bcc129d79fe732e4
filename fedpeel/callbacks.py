"""Callbacks: functions that receive each round's results, after the round is saved."""

import importlib.util
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from fedpeel.config import code
from fedpeel.errors import InputError
from fedpeel.runs.results import RoundResult
from fedpeel.text import suggest

Callback = Callable[[RoundResult], object]


def check(name: str) -> str:
    """Return the name unchanged if it is `tensorboard` or refers to a function, else raise."""
    if name == "tensorboard":
        if importlib.util.find_spec("tensorboard") is None:
            raise InputError(
                "TensorBoard is not installed: pip install tensorboard",
                code="settings.missing-package",
            )
    elif not code.is_reference(name):
        raise InputError(
            f"there is no callback `{name}`. {suggest(name, ['tensorboard'])}",
            code="settings.unknown-name",
        )
    elif not callable(code.load(name)):
        raise InputError(
            f"`{name}` is not a function. A callback is called with each round's results.",
            code="code.wrong-kind",
        )
    return name


def start(name: str, folder: Path, first_round: int, cleanup: ExitStack) -> Callback:
    """Return the callback with this name. Anything that it opens is closed by `cleanup`."""
    if name == "tensorboard":
        return _tensorboard(folder, first_round, cleanup)
    return code.load(name)  # type: ignore[no-any-return]


def _tensorboard(folder: Path, first_round: int, cleanup: ExitStack) -> Callback:
    from torch.utils.tensorboard import SummaryWriter

    writer = cleanup.enter_context(SummaryWriter(folder / "tensorboard", purge_step=first_round))

    def write(result: RoundResult) -> None:
        scalars = {"train/loss": result.loss} | {
            f"{split}/{metric}/{stage}": value
            for split, stages in result.scores.items()
            for stage, scores in stages.items()
            for metric, value in scores.items()
        }
        for tag, value in scalars.items():
            if value is not None:
                writer.add_scalar(tag, value, result.round)
        writer.flush()

    return write
