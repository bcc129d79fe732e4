"""`fedpeel revoke`."""

from pathlib import Path

from fedpeel.cli.commands.enrol import shut_out
from fedpeel.config import Settings, sources
from fedpeel.config.names import SiteName
from fedpeel.deployment.federation.folder import Federation


class RevokeOptions(Settings):
    sites: tuple[SiteName, ...]
    """Their keys are refused from now on."""


def revoke(folder: Path, words: list[str]) -> None:
    options, federation = RevokeOptions.from_table(sources.parse_words(words)), Federation(folder)
    superlink = federation.superlink()
    for name in options.sites:
        federation.mark_revoked(name)
        shut_out(superlink, name, federation.public_key(name))
        print(f"{name} is revoked. Its runs go on without it.")
