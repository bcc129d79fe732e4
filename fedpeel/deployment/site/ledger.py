"""What a site must remember across runs: its secret, what it has spent, and what it has done once.

Neither a purge nor a change of the data removes anything from it.
"""

import os
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedpeel.accounting import Mechanism
from fedpeel.cipher import KEY_BYTES
from fedpeel.errors import RefusedError
from fedpeel.permissions import private_folder, write_secret
from fedpeel.runs.files import sync_folder


class Record(BaseModel):
    """One line of ledger.jsonl."""

    key: str
    value: str = ""
    run: str = ""
    charge: Mechanism | None = None


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / "ledger.jsonl"

    @cached_property
    def secret(self) -> bytes:
        """The key under which the site hashes its data, and draws the noise on its counts."""
        if not (path := private_folder(self._folder) / "secret.key").exists():
            write_secret(path, os.urandom(KEY_BYTES))
        if len(secret := path.read_bytes()) != KEY_BYTES:
            raise _damage(path)
        return secret

    @cached_property
    def records(self) -> list[Record]:
        """All records. A line that a power cut has left unfinished was never acted on."""
        lines = self._file.read_bytes().split(b"\n")[:-1] if self._file.exists() else []
        try:
            return list(map(Record.model_validate_json, lines))
        except ValidationError:
            raise _damage(self._file) from None

    def get(self, key: str) -> str | None:
        """Return the latest value of a key, or None if it has never been recorded."""
        return next((each.value for each in reversed(self.records) if each.key == key), None)

    def add(self, record: Record) -> None:
        """Append a record, and return once it is on the disk."""
        self.records.append(record)
        private_folder(self._folder)
        with self._file.open("a+b") as file:
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
            file.write(record.model_dump_json(exclude_defaults=True).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        sync_folder(self._folder)

    def first(self, key: str, value: str) -> str:
        """Return the value that a key was first given. If it has none, that is `value`."""
        if (known := self.get(key)) is None:
            self.add(Record(key=key, value=value))
        return value if known is None else known

    def noiseless_runs(self) -> set[str]:
        """Return the runs that the site has worked on without differential privacy."""
        return {record.run for record in self.records if record.key.startswith("noiseless ")}

    def mark_noiseless(self, run: str) -> None:
        if self.get(key := f"noiseless {run}") is None:
            self.add(Record(key=key, run=run))

    def charges(self, run: str | None = None) -> tuple[Mechanism, ...]:
        """Return what one run has spent, or all runs. Steps of one kind are joined."""
        steps: dict[tuple[float, float], int] = {}
        for record in self.records:
            if record.charge and run in (None, record.run):
                noise, rate, count = record.charge
                steps[noise, rate] = steps.get((noise, rate), 0) + count
        return tuple(Mechanism(*kind, count) for kind, count in steps.items())


def _damage(path: Path) -> RefusedError:
    return RefusedError(
        "Its ledger cannot be read. The site's log says why.",
        at_site=f"{path} is damaged. Restore it from a backup.",
        code="site.bad-ledger",
    )
