"""A site's folder, which holds its settings, its keys and its policy."""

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
    """The keys of site.toml."""

    name: SiteName | None = None
    """The name that the site's key is enrolled under."""
    server: str | None = Field(None, examples=["HOST"])
    """The HOST or HOST:PORT of the server's proxy. The default port is 8443."""
    data: DataSettings | None = Field(None, examples=["PATH"])
    """The site's data, as `data=` takes it. Its `data.*` keys override the experiment's."""
    state: str = Field("state", examples=["DIR"])
    """A persistent folder for the site's runs, decoded data and log."""
    port: Annotated[int, Field(ge=1, le=65535)] = 9094
    """The port that the site's SuperNode listens on, on the loopback interface only."""
    analysis: bool = True
    """With `false`, no layer analysis or study leaves the site, whatever the policy allows."""

    @field_validator("server")
    @classmethod
    def _with_port(cls, server: str | None) -> str | None:
        return server and addresses.with_port(server)


class Site:
    """A site's settings, and the paths of its files and its state."""

    def __init__(self, folder: Path, settings: SiteSettings) -> None:
        self.folder, self.settings = folder, settings
        self.key, self.authority = folder / "site.key", folder / "ca.crt"
        self.policy_file = folder / "policy.toml"
        self.state = (folder / Path(settings.state).expanduser()).resolve()
        self.runs, self.purged = self.state / "runs", self.state / "purged"
        self.cache, self.code = self.state / "cache", self.state / "code"
        self.log, self.lock = self.state / "log.jsonl", self.state / ".lock"

    @classmethod
    def read(cls, folder: Path, given: Flat) -> Self:
        """Read a site's folder. `given` overrides the environment, which overrides site.toml."""
        folder, flat = folder.resolve(), Flat()
        if not (folder / "ca.crt").is_file():
            raise InputError(
                f"{folder} is not a site's folder: it has no ca.crt. Name the one that "
                "`fedpeel enrol` made for this site.",
                code="site.not-set-up",
            )
        if (file := folder / "site.toml").exists():
            flat = _absolute(sources.flatten(sources.read_toml(file, _LAYOUT)), folder)
        variables = {
            key: os.environ.get(_VARIABLE + key.upper()) for key in SiteSettings.model_fields
        }
        flat |= _absolute({key: text for key, text in variables.items() if text} | given, Path())
        return cls(folder, SiteSettings.from_table(sources.nest(flat)))

    def needs(self, key: str) -> Any:
        """Return the value of a setting that the site cannot do without."""
        value = getattr(self.settings, key)
        if not value or (key == "data" and "name" not in value.model_fields_set):
            raise InputError(
                f"The site has no `{key}`: write it in site.toml, or give {key}=….",
                code="site.not-set-up",
            )
        return value

    def policy(self) -> Policy:
        """Read the policy again, and return it without the outputs that other settings rule out."""
        policy = Policy.read(self.policy_file)
        return policy if self.settings.analysis else policy.without_analysis()

    def node_config(self, policy: Policy) -> dict[str, object]:
        """Return the site's settings in the form of Flower's --node-config."""
        data = self.needs("data")
        return {
            "name": self.needs("name"),
            "data": data.model_dump(include=data.model_fields_set),
            "state": str(self.runs),
            "analysis": "analysis" in policy.outputs,
            "names": policy.names,
            "trains": policy.trains,
        }


def _absolute(flat: Flat, folder: Path) -> Flat:
    locate = sources.beside(folder)
    state = {"state": str(locate(str(flat["state"])))} if "state" in flat else {}
    return sources.with_absolute_paths(flat, locate, DATASETS) | state
