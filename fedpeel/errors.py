"""The errors that a command can end with.

Each message names the cause and the cure. Its wording may change, but its `code` does not.
"""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """A setting, file or folder is unusable. The command line exits with status 2.

    Args:
        message: The cause and the cure.
        code: A stable name for the cause, such as `settings.unknown-key`.
    """

    def __init__(self, message: str, *, code: str = "input") -> None:
        super().__init__(message)
        self.code = code


class RefusedError(InputError):
    """A site refuses a request. The server reads the message, so it must not quote any data."""

    def __init__(self, message: str, at_site: str = "", *, code: str = "refused") -> None:
        super().__init__(message, code=code)
        self.at_site = at_site
        """Details that only the site may read."""


class RunError(RuntimeError):
    """A run had to stop, and can be resumed. The command line exits with status 1.

    Args:
        message: The cause and the cure.
        code: A stable name for the cause, such as `round.too-few-answers`.
    """

    def __init__(self, message: str, *, code: str = "run") -> None:
        super().__init__(message)
        self.code = code


def code_of(error: BaseException | None, default: str) -> str:
    """Return the code of one of fedpeel's errors, or `default` for any other."""
    return error.code if isinstance(error, InputError | RunError) else default


def describe(error: BaseException) -> str:
    """Return an exception as one line. Its type is left out if the error is one of fedpeel's."""
    if isinstance(error, SystemExit):
        return f"sys.exit({error.code!r}) was called before the work was done"
    message = " ".join(str(error).split())
    if isinstance(error, InputError | RunError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def reason(error: OSError) -> str:
    """Return why a file could not be used. NumPy gives no `strerror` for a short write."""
    return error.strerror or f"it could not be written whole ({error})"


def raise_hidden_interrupt(error: BaseException) -> None:
    """Raise the Ctrl-C during which this error arose, as it does if a clean-up then fails."""
    frames: set[object] = set()
    while (earlier := error.__context__) is not None:
        frames.update(frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if earlier.__traceback__ is None or earlier.__traceback__.tb_frame not in frames:
            return  # the caller of the run was handling that one
        if isinstance(earlier, KeyboardInterrupt):
            raise earlier from None
        error = earlier


def located(error: BaseException) -> str:
    """Return `describe(error)`, with the last line of the user's own code that led to it."""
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
    """Turn `sys.exit` into a `RunError`, so that a hook cannot end an unfinished run with 0."""
    try:
        yield
    except SystemExit as error:
        raise RunError(located(error), code="code.exited") from None
