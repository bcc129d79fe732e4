"""The folder that `fedpeel enrol` keeps: the authority, the server's files, and each site's."""

import re
from importlib import resources
from pathlib import Path

import tomli_w

from fedpeel.config import sources
from fedpeel.deployment import identity
from fedpeel.deployment.federation import credentials
from fedpeel.deployment.federation.superlink import SuperLink
from fedpeel.deployment.identity import Identity
from fedpeel.deployment.roster import Roster
from fedpeel.errors import InputError
from fedpeel.permissions import private_folder
from fedpeel.text import suggest

_CONNECTION = "federation"


class Federation:
    """A federation's folder on the operator's machine."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.server, self.operator = self.path / "server", self.path / "operator"
        self.runs, self._address = self.path / "runs", self.server / "address"

    def authority(self) -> credentials.Authority:
        return credentials.Authority(private_folder(self.path / "authority"))

    def has_lost_authority(self) -> bool:
        """Return whether the authority's key was deleted after it had certified the server.

        A server that is still running then has a certificate that the new authority cannot verify.
        """
        return (self.server / "ca.crt").exists() and not (self.path / "authority/ca.key").exists()

    def address(self) -> str | None:
        """Return the HOST:PORT at which the sites reach the server, as it was last given."""
        return self._address.read_text().strip() if self._address.exists() else None

    def remember_address(self, address: str) -> None:
        self._address.write_text(f"{address}\n")

    def sites(self) -> list[str]:
        """Return the sites whose public key has arrived."""
        keys = (self.path / "sites").glob(f"*/{credentials.PUBLIC_KEY}")
        return sorted(key.parent.name for key in keys)

    def invited(self) -> list[str]:
        """Return the sites that have a folder, with their keys or still without."""
        folders = (self.path / "sites").glob("*/site.toml")
        return sorted({*self.sites(), *(file.parent.name for file in folders)})

    def publish_roster(self) -> Roster:
        """Write the roster into each site's folder, and the operators' passwords for the proxy.

        The first operator's identity is made in `operator/`, unless there are others.
        """
        operators = self.path / "operators"
        if not operators.exists():
            operators.mkdir(parents=True)
            (operators / "admin.pub").write_text(
                Identity.make(private_folder(self.operator)).public + "\n"
            )
        identities = sorted((self.path / "sites").glob(f"*/{identity.PUBLIC}"))
        roster = Roster(
            operators={at.stem: identity.read_public(at) for at in sorted(operators.glob("*.pub"))},
            sites={
                at.parent.name: identity.read_public(at)
                for at in identities
                if not self.is_revoked(at.parent.name)
            },
        )
        for name in self.invited():
            roster.write(self.site(name))
        passwords = "".join(map(identity.password_line, roster.operators.values()))
        (self.server / "operators").write_text(passwords)
        return roster

    def operator_identity(self) -> Identity:
        """Return the identity of the operator on this machine."""
        if not (self.operator / identity.PRIVATE).exists():
            raise InputError(
                f"{self.operator} has no operator's identity. At the server, `fedpeel enrol` makes "
                "it. Elsewhere, `fedpeel keys` with operator=HOST does.",
                code="federation.no-identity",
            )
        return Identity.read(self.operator)

    def site(self, name: str) -> Path:
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise InputError(
                f"`{name}` cannot name a site's folder: use letters, digits and `-`.",
                code="command.bad-argument",
            )
        return self.path / "sites" / name

    def public_key(self, name: str) -> bytes:
        return credentials.public_key(self.site(name) / credentials.PUBLIC_KEY)

    def is_revoked(self, name: str) -> bool:
        return (self.site(name) / "revoked").exists()

    def mark_revoked(self, name: str) -> None:
        if name not in self.sites():
            raise InputError(
                f"There is no site `{name}`. {suggest(name, self.sites())}",
                code="command.unknown-name",
            )
        (self.site(name) / "revoked").touch()

    def revoked_error(self, name: str) -> InputError:
        """Return the error for an attempt to enrol a revoked key again."""
        return InputError(
            f"{name}'s key is revoked. To give it a new one, first delete {self.site(name)}.",
            code="federation.key-revoked",
        )

    def add_site(self, name: str) -> None:
        """Write a site's settings, and a policy unless it has one. The site makes its own keys."""
        folder = self.site(name)
        if self.is_revoked(name):
            raise self.revoked_error(name)
        self.authority().share(private_folder(folder))
        if not (policy := folder / "policy.toml").exists():
            policy.write_bytes(resources.files(__package__).joinpath("policy.toml").read_bytes())
        file = folder / "site.toml"
        old = sources.read_toml(file) if file.exists() else {}
        new = old | {"name": name}
        if address := self.address():
            new["server"] = address
        if new != old:
            file.write_text(tomli_w.dumps(new), "utf-8")

    def remember_superlink(self, address: str) -> None:
        """Store the address at which this machine's operator reaches the proxy."""
        connection = {"address": address}
        table = {"superlink": {"default": _CONNECTION, _CONNECTION: connection}}
        (self.operator / "config.toml").write_text(tomli_w.dumps(table), "utf-8")

    def superlink(self) -> SuperLink:
        config = self.operator / "config.toml"
        table = sources.flatten(sources.read_toml(config)) if config.exists() else {}
        if (address := table.get(f"superlink.{_CONNECTION}.address")) is None:
            raise InputError(
                f"{self.path} knows no SuperLink. Start it, and then: "
                f"fedpeel enrol {self.path} superlink=HOST:PORT",
                code="federation.no-superlink",
            )
        return SuperLink(str(address), self.operator / "ca.crt", self.operator_identity())
