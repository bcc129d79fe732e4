"""The command's process: how it is set up, and how it reports an error and exits."""

import atexit
import gc
import sys
from pathlib import Path

import click

from fedpeel.errors import InputError, RunError, code_of, failing_on_exit
from fedpeel.text import printable

_GENERIC_CODES = ("input", "run", "refused")


def set_up() -> None:
    """Prepare the interpreter for any command."""
    if "" not in sys.path and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # so that `module:Name` finds the user's modules
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # Frequent garbage collections slow the import of torch.
    gc.set_threshold(max(50_000, gc.get_threshold()[0]))


def tune_for_training() -> None:
    """Change the process-wide memory settings that a library call has to leave alone."""
    from fedpeel.training.hardware import keep_freed_memory

    keep_freed_memory()
    atexit.register(gc.freeze)  # Python's last collections would take seconds


def execute(command: click.Command) -> None:
    """Run `command` on the process's arguments, and turn an error into an exit status."""
    try:
        with command.make_context("fedpeel", sys.argv[1:]) as context, failing_on_exit():
            command.invoke(context)
    except click.exceptions.Exit as finished:
        sys.exit(finished.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except BrokenPipeError:
        sys.exit(1)
    except (InputError, RunError, OSError, KeyboardInterrupt) as error:
        for line in _error_lines(error):
            print(printable(line), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _error_lines(error: BaseException) -> list[str]:
    """Return `error: MESSAGE [code]`, followed by the message's other lines and its notes."""
    parts = [f"error: {str(error) or 'Interrupted.'}", *getattr(error, "__notes__", ())]
    first, *rest = "\n".join(parts).splitlines()
    code = code_of(error, "run")
    if code not in _GENERIC_CODES:
        first = f"{first} [{code}]"
    return [first, *rest]
