"""`fedpeel submit`: start a run on the sites, show its output, and fail if the run fails."""

import re
import time
from pathlib import Path

from fedpeel.deployment import signing
from fedpeel.deployment.federation import registry
from fedpeel.deployment.federation.folder import Federation
from fedpeel.deployment.federation.submission import Submission
from fedpeel.deployment.federation.submission import SubmitOptions as SubmitOptions
from fedpeel.deployment.federation.superlink import SuperLink, failure_of
from fedpeel.errors import RunError
from fedpeel.text import printable

_FLOWERS_OWN = re.compile(r"(\x1b\[\d+m|[\d/: ]+)?(DEBUG|INFO)\b|.*Successfully installed ")


def submit(folder: Path, words: list[str]) -> None:
    federation = Federation(folder)
    superlink = federation.superlink()
    submission = Submission.of(words, federation.runs)
    registry.require_names(federation, superlink)
    app = signing.signed(submission.bundle(), submission.settings, federation.operator_identity())
    number = superlink.start(app, submission.config)
    for line in (*submission.notes, f"Submission {number}."):
        print(printable(line), flush=True)
    try:
        held_back = _follow(superlink, number)
        while (run := superlink.runs(number)[0]).status.status != "finished":
            time.sleep(1)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"The run goes on. To end it: fedpeel status {folder} stop={number}")
        raise
    if run.status.sub_status != "failed":
        for line in held_back:
            print(line)
    if run.status.sub_status != "completed":
        message = failure_of(run) or f"The run was {run.status.sub_status}."
        raise RunError(message, code="federation.run-failed")


def _follow(superlink: SuperLink, number: int) -> list[str]:
    """Print the run's output as it arrives, and return the lines from its first error on.

    If the run has failed, those lines only repeat its error, with a traceback from Flower.
    """
    rest = ""
    held_back: list[str] = []
    for piece in superlink.output(number):
        *lines, rest = (rest + piece).split("\n")
        for line in lines:
            if _FLOWERS_OWN.match(line):
                continue
            if held_back or line.startswith("error: "):
                held_back.append(line)
            else:
                print(line, flush=True)
    return held_back
