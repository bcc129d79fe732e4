"""A site's folder: who it is, where its server, data and state are, and its keys and policy."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator

from fedpeel.config import Settings, sources
from fedpeel.config.names import SiteName
from fedpeel.config.sources import Flat
from fedpeel.data import DATASETS, DataSettings
from fedpeel.deployment.site.policy import Policy
from fedpeel.errors import InputError
from fedpeel.transport import addresses

_LAYOUT = 'It holds lines such as `data = "/srv/images"`.'
_VARIABLE = "FEDPEEL_SITE_"


class SiteSettings(Settings):
    name: SiteName | None = None
    """The name that its key is enrolled under."""
    server: str | None = None
    """HOST or HOST:PORT of the server's proxy, whose port is 8443 by default."""
    data: DataSettings | None = None
    """Anything that `data=` takes. The `data.*` keys that it sets overrule the experiment's."""
    state: str = "state"
    """A folder that lasts, for its runs, its decoded data and its log."""
    port: Annotated[int, Field(ge=1, le=65535)] = 9094
    """Of its SuperNode, on the loopback."""
    analysis: bool = True
    """`false` keeps the layer analysis and the studies at home, whatever the policy allows."""

    @field_validator("server")
    @classmethod
    def _with_port(cls, server: str | None) -> str | None:
        return server and addresses.with_port(server)


class Site:
    def __init__(self, folder: Path, settings: SiteSettings) -> None:
        self.settings = settings
        self.key, self.authority = folder / "site.key", folder / "ca.crt"
        self.policy_file = folder / "policy.toml"
        self.state = (folder / Path(settings.state).expanduser()).resolve()
        self.runs, self.purged = self.state / "runs", self.state / "purged"
        self.cache, self.code = self.state / "cache", self.state / "code"
        self.log, self.lock = self.state / "log.jsonl", self.state / ".lock"

    @classmethod
    def read(cls, folder: Path, given: Flat) -> Self:
        """The command's words overrule the environment, and that overrules site.toml."""
        folder, flat = folder.resolve(), Flat()
        if not (folder / "ca.crt").is_file():
            raise InputError(
                f"{folder} is not a site's folder: it has no ca.crt. Name the one that "
                "`fedpeel enrol` made for this site."
            )
        if (file := folder / "site.toml").exists():
            flat = _absolute(sources.flatten(sources.read_toml(file, _LAYOUT)), folder)
        variables = {
            key: os.environ.get(_VARIABLE + key.upper()) for key in SiteSettings.model_fields
        }
        flat |= _absolute({key: text for key, text in variables.items() if text} | given, Path())
        return cls(folder, SiteSettings.from_table(sources.nest(flat)))

    def needs(self, key: str) -> Any:
        value = getattr(self.settings, key)
        if not value or (key == "data" and "name" not in value.model_fields_set):
            raise InputError(f"The site has no `{key}`: write it in site.toml, or give {key}=….")
        return value

    def policy(self) -> Policy:
        """As the file has it now."""
        policy = Policy.read(self.policy_file)
        unwanted = set()
        if policy.min_count > 1:  # the studies hold single samples' points, and many small counts
            unwanted = {"studies"}
        if not self.settings.analysis or "analysis" not in policy.outputs:
            unwanted = {"analysis", "studies"}
        outputs = tuple(each for each in policy.outputs if each not in unwanted)
        return policy.model_copy(update={"outputs": outputs})

    def node_config(self, policy: Policy) -> dict[str, object]:
        """What a ClientApp would have from --node-config."""
        data = self.needs("data")
        return {
            "name": self.needs("name"),
            "data": data.model_dump(include=data.model_fields_set),
            "state": str(self.runs),
            "analysis": "analysis" in policy.outputs,
            "names": policy.names,
        }


def _absolute(flat: Flat, folder: Path) -> Flat:
    locate = sources.beside(folder)
    state = {"state": str(locate(str(flat["state"])))} if "state" in flat else {}
    return sources.with_absolute_paths(flat, locate, DATASETS) | state
