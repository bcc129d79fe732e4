"""From what a client raised to the reply that tells the server."""

import errno
import traceback
from collections.abc import Callable

import torch

from fedpeel.errors import InputError, RunError, describe, located
from fedpeel.federation.deadline import Overdue
from fedpeel.federation.protocol import Failure, Letter, Reply, Request

Handler = Callable[[Letter[Request]], Letter[Reply]]


def answer(handler: Handler, letter: Letter[Request]) -> Letter[Reply]:
    """A failure is a reply too, so that the server learns what kind it was."""
    try:
        return handler(letter)
    except Overdue as overdue:
        return Letter(Reply(failure=Failure(kind="timeout", message=str(overdue))))
    except Exception as error:
        return Letter(Reply(failure=_failure(error)))


def _failure(error: Exception) -> Failure:
    trace = "".join(traceback.format_exception(error))
    out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if out_of_memory or "can't allocate memory" in str(error):
        message = "A client ran out of memory. Lower workers, batch-size or data.size."
        return Failure(kind="fatal", message=message, traceback=trace)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = f"A client could not use the disk: {error.strerror}. Make room."
        return Failure(kind="fatal", message=message, traceback=trace)
    if isinstance(error, InputError | RunError):
        return Failure(
            kind="input" if isinstance(error, InputError) else "fatal", message=str(error)
        )
    if isinstance(error, FloatingPointError):
        return Failure(kind="non-finite", message=str(error) or describe(error))
    return Failure(kind="error", message=located(error)[:500], traceback=trace)
