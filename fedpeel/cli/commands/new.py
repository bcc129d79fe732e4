"""`fedpeel new`: write a Flower app for a method of the user's own."""

import re
import tomllib
from importlib import resources
from pathlib import Path

from fedpeel.errors import InputError
from fedpeel.text import printable

RUN_CONFIG_KEYS = (
    "data", "partition", "clients", "fraction", "model", "strategy", "task", "rounds", "epochs",
    "batch-size", "lr", "momentum", "weight-decay", "optimizer", "seed", "metric", "timeout",
    "min-clients", "client-dropout", "device", "threads", "precision", "init", "out",
)  # fmt: skip
"""The experiment's keys that an app declares, so that `flwr run --run-config` accepts them."""


def write_app(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise InputError(
            f"{folder} is not an empty folder, and is left as it is. Name a new one.",
            code="command.output-exists",
        )
    files = tomllib.loads(resources.files(__package__).joinpath("app.toml").read_text("utf-8"))
    declarations = "\n".join(f'{key} = ""' for key in RUN_CONFIG_KEYS)
    folder.mkdir(parents=True, exist_ok=True)
    for file, template in files.items():
        text = template.replace("RUN_CONFIG_KEYS", declarations)
        (folder / file).write_text(text.replace("APP_NAME", _app_name(folder)), "utf-8")
    print(printable(f"Wrote {', '.join(files)} in {folder}."))
    print("From there: fedpeel run experiment.toml")


def _app_name(folder: Path) -> str:
    """Return the folder's name in the form that Flower accepts for an app."""
    name = re.sub("[^a-z0-9]+", "-", folder.resolve().name.lower()).lstrip("-0123456789")
    return name[:32].rstrip("-") or "app"
