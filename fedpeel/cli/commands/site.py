"""`fedpeel site`: what is done at a site."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from fedpeel.config import Settings, sources
from fedpeel.deployment.site import audit, storage
from fedpeel.deployment.site.settings import Site
from fedpeel.errors import InputError, RunError
from fedpeel.report.table import Table
from fedpeel.text import counted, listed, printable, quantity, suggest
from fedpeel.training import hardware
from fedpeel.transport.messages import SECURE

S = TypeVar("S", bound=Settings)
_KINDS = {"query.register": "register", "evaluate.study": "study", "evaluate.export": "export"}
_KINDS |= {kind: kind.removeprefix("train.") for kind in SECURE}


class CheckOptions(Settings):
    task: str = "supervised"
    """The task that the data is to be read for."""


class LogOptions(Settings):
    run: str | None = None
    """Only this run's messages."""


class PurgeOptions(Settings):
    run: str
    """As `fedpeel site log` names it."""


def start(words: list[str]) -> None:
    from fedpeel.deployment.site.node import serve

    site, _ = _read(words, Settings)
    hardware.keep_freed_memory()
    serve(site)


def check(words: list[str]) -> None:
    from fedpeel.deployment.site.checks import run_all

    site, options = _read(words, CheckOptions)
    failed = []
    for name, outcome, finding in run_all(site, options.task):
        print(printable(f"{name:<12} {outcome:<8} {finding}"), flush=True)
        failed += [name] * (outcome == "FAILED")
    if failed:
        raise RunError(f"The site is not ready. Mend its {listed(failed)}.")


def log(words: list[str]) -> None:
    site, options = _read(words, LogOptions)
    if not site.log.exists():
        raise InputError(f"There is no {site.log}: the site has never started with that `state`.")
    lines = list(audit.read(site.log))
    entries = [entry for entry, _ in lines if entry]
    runs = {entry.submission: entry.run for entry in entries if entry.run and entry.submission}
    for entry in entries:
        entry.run = entry.run or runs.get(entry.submission, "")
    if options.run:
        known = sorted({entry.run for entry in entries} - {""})
        if options.run not in known:
            raise InputError(f"The log has no run `{options.run}`. {suggest(options.run, known)}")
        entries = [entry for entry in entries if entry.run == options.run]
    header = ["time (UTC)", "run", "round", "message", "strategy", "code", "sent", ""]
    print(Table("", header, list(map(_row, entries)), text_columns=len(header)).plain())
    total = sum((Counter(entry.sent) for entry in entries), Counter[str]())
    messages = counted(sum(bool(entry.message) for entry in entries), "message")
    print("\n" + printable(f"{messages}. Sent in all: {_sizes(total.most_common()) or 'nothing'}."))
    if broken := [str(at) for at, (_, follows) in enumerate(lines, start=1) if not follows]:
        raise RunError(
            f"{site.log} has been changed or damaged, at or just before line {listed(broken)}."
        )


def purge(words: list[str]) -> None:
    site, options = _read(words, PurgeOptions)
    storage.purge(site, options.run)
    print(
        f"{options.run} is purged: its states and its model, and all decoded data. The site now "
        "refuses that run. Its log is kept."
    )


def _read(words: list[str], kind: type[S]) -> tuple[Site, S]:
    """From then on the process keeps to the site's own cache, and its files to itself."""
    named = bool(words) and ("=" not in words[0] or Path(words[0][:255]).is_dir())
    flat = sources.parse_words(words[named:])
    options = kind.from_table({key: flat.pop(key) for key in [*flat] if kind.has_key(key)})
    site = Site.read(Path(words[0] if named else "."), flat)
    os.umask(0o077)
    os.environ["FEDPEEL_CACHE"] = str(site.cache)
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # or a model's name could make it fetch code
    return site, options


def _row(entry: audit.Entry) -> list[str]:
    code = {"fedpeel": entry.fedpeel} | entry.files
    return [
        entry.time[:19].replace("T", " "),
        entry.run,
        str(entry.round or ""),
        _KINDS.get(entry.kind, entry.kind),
        entry.strategy,
        ", ".join(f"{name} {digest[:8]}" for name, digest in code.items() if digest),
        _sizes(entry.sent.items()),
        entry.failure,
    ]


def _sizes(sent: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{kind} {quantity(size, 'B')}" for kind, size in sent)
