"""From what a client raised to the failure that the server is told of."""

import errno
import sys
import traceback

import torch

from fedpeel.errors import (
    InputError,
    RefusedError,
    RunError,
    describe,
    located,
    raise_hidden_interrupt,
)
from fedpeel.text import printable
from fedpeel.transport.messages import Failure, FailureKind
from fedpeel.transport.timeout import ClientTimeout


def failure_of(error: Exception | ClientTimeout | SystemExit) -> Failure:
    raise_hidden_interrupt(error)
    if isinstance(error, ClientTimeout):
        return Failure(kind="timeout", message=str(error))
    if isinstance(error, SystemExit):
        return Failure(kind="fatal", message=located(error))
    trace = "".join(traceback.format_exception(error))
    out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if out_of_memory or "can't allocate memory" in str(error):
        message = "A client ran out of memory. Lower workers, batch-size or data.size."
        return Failure(kind="fatal", message=message, traceback=trace)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = f"A client could not use the disk: {error.strerror}. Make room."
        return Failure(kind="fatal", message=message, traceback=trace)
    if isinstance(error, RefusedError):
        if error.at_site:
            print(f"error: {printable(error.at_site)}", file=sys.stderr)
        return Failure(kind="refused", message=str(error), code=error.code, at_site=error.at_site)
    if isinstance(error, InputError | RunError):
        kind: FailureKind = "input" if isinstance(error, InputError) else "fatal"
        return Failure(kind=kind, message=str(error), code=error.code)
    if isinstance(error, FloatingPointError):
        return Failure(kind="non-finite", message=str(error) or describe(error))
    return Failure(kind="error", message=located(error)[:500], traceback=trace)
