"""`fedpeel enrol`: a federation's certificates and keys, and telling its SuperLink of the sites."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from fedpeel.config import Settings, sources
from fedpeel.config.names import SiteName
from fedpeel.deployment.federation.folder import Federation
from fedpeel.deployment.federation.superlink import UNREGISTERED, SuperLink
from fedpeel.errors import InputError
from fedpeel.transport import addresses


class EnrolOptions(Settings):
    sites: tuple[SiteName, ...] = ()
    """Each gets a folder with all that it needs, and a key unless it has one."""
    all: bool = False
    """Also every site that the folder has already."""
    server: Annotated[str, AfterValidator(addresses.with_port)] | None = None
    """HOST or HOST:PORT at which the sites reach the server. It is remembered."""
    hosts: tuple[str, ...] = ()
    """The server's further names and addresses, besides the loopback."""
    superlink: str | None = None
    """HOST:PORT of a running SuperLink, with which the sites are then registered."""


def enrol(folder: Path, words: list[str]) -> None:
    """Given again, it keeps every key, and renews the server's certificate only if it has to."""
    options, federation = EnrolOptions.from_table(sources.parse_words(words)), Federation(folder)
    known = federation.sites() * options.all
    revoked = [name for name in known if federation.is_revoked(name)]
    sites = sorted({*options.sites, *(name for name in known if name not in revoked)})
    folders = {name: federation.site(name) for name in sites}
    public = [addresses.host_of(options.server)] if options.server else []
    hosts = ["localhost", "127.0.0.1", *options.hosts, *public]
    replaced = federation.has_lost_authority()
    if federation.authority().certify(federation.server, hosts):
        print(f"New certificate in {federation.server}. A running server needs a restart for it.")
    if options.server:
        federation.remember_address(options.server)
    for name in sites:
        federation.add_site(name)
        print(f"{name}: its key, its policy and the certificate to trust are in {folders[name]}.")
    if options.sites and not federation.address():
        print("Each still needs the server's address, which server=HOST puts there.")
    if options.superlink:
        federation.remember_superlink(options.superlink)
        if replaced:
            print("The authority is new, so no site can be registered before that restart.")
            return
        superlink = federation.superlink()
        for name in revoked:  # the SuperLink's database may be of an earlier day
            shut_out(superlink, name, federation.public_key(name))
        for name in sites:
            print(_registered(superlink, name, federation.public_key(name), folders[name]))


def shut_out(superlink: SuperLink, name: str, key: bytes) -> None:
    for node in superlink.nodes():
        if node.status != UNREGISTERED and (node.name == name or node.public_key == key):
            superlink.unregister(node)


def _registered(superlink: SuperLink, name: str, key: bytes, folder: Path) -> str:
    """A name has one key, and a key one name."""
    own = next((node for node in superlink.nodes() if node.public_key == key), None)
    if own is None:
        shut_out(superlink, name, key)
        superlink.register(key, name)
    elif own.status == UNREGISTERED:
        raise InputError(f"{name}'s key is revoked. To give it a new one, first delete {folder}.")
    elif not own.name:
        return (
            f"warning: {name}'s key was registered without its name, so nothing binds the two. "
            "Start the SuperLink with an empty database, and enrol again with all=true."
        )
    elif own.name != name:
        raise InputError(
            f"The key in {folder} is {own.name}'s. Delete it, and {name} gets its own."
        )
    return f"{name} is registered."
