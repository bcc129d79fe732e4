"""`fedpeel enrol`: make a federation's certificates and roster, and register its sites."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from fedpeel.config import Settings, sources
from fedpeel.config.names import SiteName
from fedpeel.deployment.federation import registry
from fedpeel.deployment.federation.credentials import PUBLIC_KEY
from fedpeel.deployment.federation.folder import Federation
from fedpeel.deployment.identity import PUBLIC
from fedpeel.text import printable
from fedpeel.transport import addresses


class EnrolOptions(Settings):
    sites: tuple[SiteName, ...] = Field((), examples=["[A,B]"])
    """The sites to enrol. Each gets a folder, into which you put the public keys that it sends."""
    all: bool = False
    """Also enrol every site that already has a folder."""
    server: Annotated[str, AfterValidator(addresses.with_port)] | None = Field(
        None, examples=["HOST"]
    )
    """The HOST or HOST:PORT at which the sites reach the server. It is remembered."""
    hosts: tuple[str, ...] = Field((), examples=["[NAME]"])
    """More names and addresses for the server's certificate, which always has the loopback."""
    superlink: str | None = Field(None, examples=["HOST:PORT"])
    """The HOST:PORT of the running server's proxy, to register the sites through."""


def enrol(folder: Path, words: list[str]) -> None:
    """Write the federation's certificates and its sites' folders, and register the sites.

    Repeating the command keeps every key, and renews the server's certificate only if needed.
    """
    options = EnrolOptions.from_table(sources.parse_words(words))
    federation = Federation(folder)
    known = federation.invited() if options.all else []
    revoked = [name for name in known if federation.is_revoked(name)]
    sites = sorted({*options.sites, *(name for name in known if name not in revoked)})
    folders = {name: federation.site(name) for name in sites}
    hosts = ["localhost", "127.0.0.1", *options.hosts]
    if options.server:
        hosts.append(addresses.host_of(options.server))
    authority_is_new = federation.has_lost_authority()
    if federation.authority().certify(federation.server, hosts):
        print(f"New certificate in {federation.server}. A running server needs a restart for it.")
    if options.server:
        federation.remember_address(options.server)
    for name in sites:
        federation.add_site(name)
        print(f"{name}: send it {folders[name]}.{_awaited(folders[name])}")
    roster = federation.publish_roster()
    print(f"The roster, which each site has to pin, is {roster.fingerprint}:")
    for line in roster.lines():
        print(f"  {printable(line)}")
    if options.sites and not federation.address():
        print("Each site still needs the server's address. Enrol again with server=HOST.")
    if not options.superlink:
        return
    federation.authority().share(federation.operator)
    federation.remember_superlink(options.superlink)
    if authority_is_new:
        print("The authority is new, so no site can be registered before that restart.")
        return
    superlink = federation.superlink()
    for name in revoked:  # the SuperLink's database may be a backup from before the revocation
        registry.unregister(federation, superlink, name)
    for name in sorted(set(sites).intersection(federation.sites())):
        registry.register(federation, superlink, name)
        print(f"{name} is registered.")


def _awaited(folder: Path) -> str:
    """Return what still has to be done about the keys in a site's folder."""
    if missing := [name for name in (PUBLIC_KEY, PUBLIC) if not (folder / name).exists()]:
        return (
            f" It runs `fedpeel keys`, and sends you {' and '.join(missing)}. Put what it sends "
            "into that folder, and enrol again."
        )
    return ""
