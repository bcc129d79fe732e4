"""`fedpeel revoke`: shut sites out of a federation."""

from pathlib import Path

from pydantic import Field

from fedpeel.config import Settings, sources
from fedpeel.config.names import SiteName
from fedpeel.deployment.federation import registry
from fedpeel.deployment.federation.folder import Federation


class RevokeOptions(Settings):
    sites: tuple[SiteName, ...] = Field(examples=["[A,B]"])
    """The sites whose keys are refused from now on."""


def revoke(folder: Path, words: list[str]) -> None:
    options = RevokeOptions.from_table(sources.parse_words(words))
    federation = Federation(folder)
    superlink = federation.superlink()
    for name in options.sites:
        federation.mark_revoked(name)
        registry.unregister(federation, superlink, name)
        print(f"{name} is revoked. Its runs go on without it.")
    print("Between runs, `fedpeel enrol` writes a new roster, for the other sites to pin.")
