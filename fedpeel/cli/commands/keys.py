"""`fedpeel keys`: make private keys on the machine that uses them."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from fedpeel.config import Settings, sources
from fedpeel.deployment.federation import credentials
from fedpeel.deployment.federation.folder import Federation
from fedpeel.deployment.identity import PUBLIC, Identity, fingerprint
from fedpeel.permissions import private_folder
from fedpeel.transport import addresses


class KeysOptions(Settings):
    operator: Annotated[str, AfterValidator(addresses.with_port)] | None = Field(
        None, examples=["HOST"]
    )
    """Make an operator's keys, for the server at this HOST or HOST:PORT. Default: a site's."""


def keys(folder: Path, words: list[str]) -> None:
    """Make the keys that are missing, and say which public files to send."""
    options = KeysOptions.from_table(sources.parse_words(words))
    if options.operator:
        federation = Federation(folder)
        identity = Identity.make(private_folder(federation.operator))
        federation.remember_superlink(options.operator)
        print(f"Send {federation.operator / PUBLIC} to the server, for operators/YOUR-NAME.pub.")
        print(f"Put the server's ca.crt into {federation.operator}.")
    else:
        identity = Identity.make(private_folder(folder))
        credentials.make_node_key(folder)
        print(f"Send {folder / credentials.PUBLIC_KEY} and {folder / PUBLIC} to the operator.")
    print(f"The others will ask you to confirm your fingerprint: {fingerprint(identity.public)}")
