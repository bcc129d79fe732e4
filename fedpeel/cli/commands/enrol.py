"""`fedpeel enrol`: a federation's certificates and keys, and telling its SuperLink of the sites."""

import os
import re
import subprocess
import sys
from pathlib import Path

import tomli_w

from fedpeel.cli import credentials
from fedpeel.errors import InputError, RunError
from fedpeel.settings import Settings, sources

_CONNECTION = "federation"


class EnrolOptions(Settings):
    sites: tuple[str, ...] = ()
    """Each gets a key, unless it has one."""
    hosts: tuple[str, ...] = ()
    """The names and addresses under which the server is reached, besides the loopback."""
    superlink: str | None = None
    """HOST:PORT of a running SuperLink, with which the sites are then registered."""


def enrol(folder: Path, words: list[str]) -> None:
    """Given again, it keeps every key, and renews the server's certificate only for a new host."""
    options = EnrolOptions.from_table(sources.parse_words(words))
    for site in options.sites:
        if not re.fullmatch(r"\w[\w.-]*", site):
            raise InputError(f"`{site}` cannot name a site's folder: use letters, digits and `-`.")
    folder = folder.resolve()
    authority = credentials.Authority(folder / "authority")
    if authority.certify(folder / "server", ["localhost", "127.0.0.1", *options.hosts]):
        print(f"New certificate in {folder / 'server'}. A running server needs a restart for it.")
    for site in options.sites:
        authority.admit(folder / "sites" / site)
        print(f"{site}: its key and the certificate to trust are in {folder / 'sites' / site}.")
    if options.superlink:
        home = folder / "operator"
        connection = {"address": options.superlink, "root-certificates": str(authority.share(home))}
        table = {"superlink": {"default": _CONNECTION, _CONNECTION: connection}}
        (home / "config.toml").write_text(tomli_w.dumps(table))
        for site in options.sites:
            _register(folder / "sites" / site / credentials.PUBLIC_KEY, site, home)


def _register(key: Path, site: str, home: Path) -> None:
    flwr = [sys.executable, "-c", "from flwr.cli.app import app; app()"]
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    result = subprocess.run(
        [*flwr, "supernode", "register", str(key), _CONNECTION],
        env=os.environ | quiet | {"FLWR_HOME": str(home)},
        capture_output=True,
        text=True,
    )
    said = " ".join(re.sub("[─│╭╮╰╯]", " ", result.stdout + result.stderr).split())
    if result.returncode and "already" not in said:
        raise RunError(
            f"{site} was not registered: {said[-300:]} Is the SuperLink at that address?"
        )
    print(f"{site} is registered.")
