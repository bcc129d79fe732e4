"""Registering sites with the SuperLink, so that each name has one key and each key one name."""

from fedpeel.deployment.federation.folder import Federation
from fedpeel.deployment.federation.superlink import UNREGISTERED, SuperLink
from fedpeel.errors import InputError
from fedpeel.text import listed
from fedpeel.transport.enrolment import ENROL_AGAIN


def register(federation: Federation, superlink: SuperLink, name: str) -> None:
    """Register a site's key under its name, and revoke any other key that had the name."""
    key, folder = federation.public_key(name), federation.site(name)
    node = next((node for node in superlink.nodes() if node.public_key == key), None)
    if node is None:
        unregister(federation, superlink, name)
        superlink.register(key, name)
    elif node.status == UNREGISTERED:
        raise federation.revoked_error(name)
    elif not node.name:
        raise _nameless_error([name])
    elif node.name != name:
        raise InputError(
            f"The key in {folder} is {node.name}'s. Replace it with the one that {name} has made.",
            code="federation.name-conflict",
        )


def unregister(federation: Federation, superlink: SuperLink, name: str) -> None:
    """Revoke every registration that has this site's name or its key."""
    key = federation.public_key(name)
    for node in superlink.nodes():
        if node.status != UNREGISTERED and (node.name == name or node.public_key == key):
            superlink.unregister(node)


def require_names(federation: Federation, superlink: SuperLink) -> None:
    """Raise an error if the SuperLink holds an enrolled key without its site's name.

    Such a site could claim any name. A SuperLink without authentication passes, because its
    nodes make keys of their own, which are not in the federation's folder.
    """
    nodes = [node for node in superlink.nodes() if node.status != UNREGISTERED and not node.name]
    keys = {node.public_key for node in nodes}
    if not keys:
        return
    if names := [name for name in federation.sites() if federation.public_key(name) in keys]:
        raise _nameless_error(names)


def _nameless_error(names: list[str]) -> InputError:
    return InputError(
        f"The SuperLink holds the key of {listed(names)} without the name, so a site could claim "
        f"another's name. {ENROL_AGAIN}",
        code="federation.key-without-name",
    )
