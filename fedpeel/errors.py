"""The ways in which a command ends badly. Each message names the cause and the cure."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

__all__ = ["InputError", "RunError", "describe", "located"]


class InputError(ValueError):
    """A setting, file or folder is unusable. The command line exits with status 2."""


class RefusedError(InputError):
    """A site will not do what it was asked. The server is told, so the message names no data."""

    def __init__(self, message: str, at_site: str = "") -> None:
        super().__init__(message)
        self.at_site = at_site
        """What only the site may read."""


class RunError(RuntimeError):
    """A run had to stop, and can be resumed. The command line exits with status 1."""


def describe(error: BaseException) -> str:
    """An exception as one line, without its type where the message is ours."""
    if isinstance(error, SystemExit):
        return f"sys.exit({error.code!r}) was called before the work was done"
    message = " ".join(str(error).split())
    if isinstance(error, InputError | RunError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def located(error: BaseException) -> str:
    """`describe`, with the last line of the user's own code that led to the error."""
    package = str(Path(__file__).parent)
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((package, "<", sysconfig.get_path("stdlib")))
        and "site-packages" not in frame.filename
    ]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return describe(error) + place


@contextmanager
def failing_on_exit() -> Iterator[None]:
    """Or a user's hook could end an unfinished run with status 0."""
    try:
        yield
    except SystemExit as error:
        raise RunError(located(error)) from None
