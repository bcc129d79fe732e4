"""The roster: the public identity of each of a federation's sites and operators."""

from pathlib import Path
from typing import Self

import tomli_w
from pydantic import Field

from fedpeel.config import Settings, sources
from fedpeel.config.names import SiteName
from fedpeel.deployment.identity import Public, fingerprint
from fedpeel.errors import InputError

ROSTER = "roster.toml"


class Roster(Settings):
    operators: dict[str, Public] = Field(default_factory=dict)
    sites: dict[SiteName, Public] = Field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        table = sources.read_toml(folder / ROSTER, "Ask the operator for a new copy.")
        try:
            return cls.from_table(table)
        except InputError as error:
            raise InputError(f"{folder / ROSTER}: {error}", code="site.bad-roster") from None

    def write(self, folder: Path) -> None:
        (folder / ROSTER).write_text(tomli_w.dumps(self.as_table()), "utf-8")

    @property
    def fingerprint(self) -> str:
        """A hash of the content, which does not depend on how the file is written."""
        return fingerprint(self.as_table())

    def lines(self) -> list[str]:
        """Return a line for each member, with the fingerprint that `fedpeel keys` showed it."""
        roles = {"operator": self.operators, "site": self.sites}
        return [
            f"{fingerprint(public)}  {role} {name}"
            for role, members in roles.items()
            for name, public in members.items()
        ]
