"""`fedpeel submit`: as `flwr run --stream`, but it ends as the run does."""

import re
import time
from pathlib import Path

from fedpeel.deployment.federation.folder import Federation
from fedpeel.deployment.federation.submission import Submission
from fedpeel.deployment.federation.superlink import SuperLink, failure_of
from fedpeel.errors import RunError
from fedpeel.text import printable

_FLOWERS_OWN = re.compile(r"(\x1b\[\d+m)?(DEBUG|INFO)\b|.*Successfully installed ")


def submit(folder: Path, words: list[str]) -> None:
    federation = Federation(folder)
    superlink, submission = federation.superlink(), Submission.of(words, federation.runs)
    number = superlink.start(submission.bundle(), submission.config)
    for line in (*submission.notes, f"Submission {number}."):
        print(printable(line), flush=True)
    try:
        _follow(superlink, number)
        while (run := superlink.runs(number)[0]).status.status != "finished":
            time.sleep(1)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"The run goes on. To end it: fedpeel status {folder} stop={number}")
        raise
    if run.status.sub_status != "completed":
        raise RunError(failure_of(run) or f"The run was {run.status.sub_status}.")


def _follow(superlink: SuperLink, number: int) -> None:
    """Up to an error of ours, which Flower repeats with a traceback, and `submit` ends with."""
    rest, failed = "", False
    for piece in superlink.output(number):
        *lines, rest = (rest + piece).split("\n")
        for line in lines:
            failed = failed or line.startswith("error: ")
            if not (failed or _FLOWERS_OWN.match(line)):
                print(line, flush=True)
