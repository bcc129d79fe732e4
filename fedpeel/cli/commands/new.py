"""`fedpeel new`."""

import re
import tomllib
from importlib import resources
from pathlib import Path

from fedpeel.errors import InputError
from fedpeel.text import printable


def write_app(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder, and is left as it is. Name a new one.")
    files = tomllib.loads(resources.files(__package__).joinpath("app.toml").read_text("utf-8"))
    name = (
        re.sub("[^a-z0-9]+", "-", folder.resolve().name.lower()).lstrip("-0123456789").rstrip("-")
    )
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        (folder / file).write_text(
            text.replace("APP_NAME", name[:32].rstrip("-") or "app"), "utf-8"
        )
    print(printable(f"Wrote {', '.join(files)} in {folder}."))
    print("From there: fedpeel run experiment.toml")
