"""Writing a self-contained HTML page, and each of its figures as a file beside it."""

import base64
import hashlib
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import jinja2

from fedpeel.errors import RunError
from fedpeel.report.explorer import Explorer
from fedpeel.report.plots import Picture
from fedpeel.report.table import Table
from fedpeel.runs.files import write_whole
from fedpeel.text import STAGE_LEGEND


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    findings: Sequence[str]
    warnings: Sequence[str]
    sections: Sequence[Picture | Table | Explorer]
    settings: str = ""
    """The run's settings as TOML, shown folded at the end of the page."""

    def write(self, folder: Path) -> Path:
        """Write report.html and figures/ in the folder, and return the page's path."""
        template, script = _resource("page.toml")["template"], _resource("explorer.toml")["script"]
        environment = jinja2.Environment(autoescape=True, trim_blocks=True)
        environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
        environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
        digest = hashlib.sha256(script.encode()).digest()
        html = environment.from_string(template).render(
            vars(self), script=script, digest=digest, legend=STAGE_LEGEND
        )
        figures = {
            f"{each.name}.{kind}": getattr(each, kind)
            for each in self.sections
            if isinstance(each, Picture)
            for kind in ("svg", "pdf", "csv")
            if kind != "csv" or each.csv
        }
        try:
            (folder / "figures").mkdir(parents=True, exist_ok=True)
            for name, content in figures.items():
                write_whole(folder / "figures" / name, content, durable=False)
            write_whole(folder / "report.html", html.encode(errors="replace"), durable=False)
        except OSError as error:
            raise RunError(
                f"Could not write the report in {folder}: {error.strerror}. "
                "The results are intact, and `fedpeel report` writes the report again.",
                code="report.unwritable",
            ) from None
        return folder / "report.html"


def _resource(name: str) -> dict[str, str]:
    return tomllib.loads(resources.files(__package__).joinpath(name).read_text("utf-8"))
