"""Rewrite the parts of the manual that come from the code: python docs/generate.py"""

import dataclasses
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import typer

from fedpeel import cli
from fedpeel.cli.commands import (
    enrol,
    evaluate,
    export,
    landscape,
    listing,
    predict,
    probe,
    revoke,
    site,
    status,
)
from fedpeel.client.context import ClientContext
from fedpeel.comparison.runner import CompareOptions
from fedpeel.config import Settings
from fedpeel.data import DATASETS
from fedpeel.data.partitions import Pool
from fedpeel.deployment.site.audit import Entry
from fedpeel.deployment.site.policy import Policy
from fedpeel.deployment.site.settings import SiteSettings
from fedpeel.experiment import Experiment
from fedpeel.models import MODELS, ModelSettings
from fedpeel.runs.tables import COLUMNS
from fedpeel.strategies import STRATEGIES, Strategy
from fedpeel.tasks.batch import Batch
from fedpeel.training.batches import Batches

DOCS = Path(__file__).parent
MODULES = ("fedpeel", "fedpeel.analysis", "fedpeel.flower", "fedpeel.testing")
COMPONENTS = ("fedpeel.strategies", "fedpeel.strategies.rules")
GIVEN = (Batch, Batches, Pool)
"""Classes that hooks are given, and that nobody has to import."""
INTERNAL = {
    "Batches": {
        *("inputs", "meter", "of", "order", "pixels", "channels_last"),
        *("batch", "counting", "first", "rows", "sizes", "target"),
        *("example", "outputs", "with_outputs"),
    },
    "Client": {"epochs_done"},
    "Models": {
        "settings",
        "seed",
        "freeze",
        "equip",
        "member",
        "pretrained",
        "needs_scores",
        "made",
        "target",
        "parts",
    },
    "Classifier": {"as_served", "labels_in"},
    "Partition": {"suited_to"},
    "Server": {"records", "warnings", "unresumable"},
    "Step": {"head_inputs"},
    "Strategy": {
        "has_key",
        "resident",
        "portable_server",
        "packs_weights",
        "why_not_summed",
        "steady_step",
    },
}
TYPES = {
    "fedpeel.Layers": "A tuple that names parts of a model: `head`, `norm`, or a module.",
    "fedpeel.Tree": "A dict of tensors and further such dicts: all that can be sent or saved.",
}
BUILT_BY_USERS = {"Exhibit", "LDAWA", "Run"}
OPTIONS = {
    "compare": CompareOptions,
    "enrol": enrol.EnrolOptions,
    "evaluate": evaluate.EvaluateOptions,
    "export": export.ExportOptions,
    "landscape": landscape.LandscapeOptions,
    "predict": predict.PredictOptions,
    "probe": probe.ProbeOptions,
    "revoke": revoke.RevokeOptions,
    "site": SiteSettings,
    "site check": site.CheckOptions,
    "site log": site.LogOptions,
    "site purge": site.PurgeOptions,
    "status": status.StatusOptions,
}


def arguments(function):
    """As in a signature, without types."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain))


def members(cls):
    fields = (
        [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    names = dict.fromkeys([*getattr(cls, "model_fields", ()), *fields, *vars(cls)])
    for name in names:
        hidden = name.startswith(("_", "model_", "test_")) or name in INTERNAL.get(cls.__name__, ())
        own = getattr(cls, name, None)
        if not hidden and not name.isupper():
            yield name + (
                arguments(own) if inspect.isfunction(own) or inspect.ismethod(own) else ""
            )


def python_names():
    """Each name with its arguments, its summary and its members."""
    things = {cls.__name__: cls for cls in GIVEN}
    for module in map(importlib.import_module, MODULES):
        things |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for name, thing in sorted(things.items(), key=lambda item: (item[0].count(".") or 9, item[0])):
        is_class = inspect.isclass(thing) and thing.__module__.startswith("fedpeel")
        called = inspect.isfunction(thing) or (is_class and thing.__name__ in BUILT_BY_USERS)
        if called and not hasattr(thing, "model_fields"):
            name += arguments(thing)
        about = (thing.__doc__ or "").partition("\n")[0] if is_class or called else TYPES[name]
        yield (
            name,
            "" if about.startswith(f"{thing.__name__}(") else about,
            list(members(thing)) if is_class else [],
        )


def keys(settings: type[Settings], prefix=""):
    return [key for key, _, _ in listing.keys(settings, prefix)]


def surface():
    """A line for everything that programs and scripts may rely on."""
    for name, _, own in python_names():
        yield name
        yield from (f"{name.partition('(')[0]}.{member}" for member in own)
    for module in map(importlib.import_module, COMPONENTS):
        names = [name for name in module.__all__ if inspect.isclass(getattr(module, name))]
        yield from (f"{module.__name__}.{name}" for name in names)
    command = typer.main.get_command(cli.app)
    yield from (f"flag {flag}" for option in command.params for flag in option.opts)
    yield from (f"command {name}" for name in command.commands)
    yield from (f"command site {name}" for name in command.commands["site"].commands)
    yield from ("command submit app", "command submit resume")
    yield from (f"policy {key}" for key in keys(Policy))
    yield from (f"site log {field}" for field in Entry.model_fields)
    for name, options in OPTIONS.items():
        yield from (f"command {name} {key}" for key in keys(options) if "." not in key)
    yield from (f"key {key}" for key in keys(Experiment))
    for catalogue in listing.CATALOGUES.values():
        for name, component in catalogue.entries.items():
            own = [] if name.startswith("flwr-") else keys(component)  # those are flwr-datasets'
            yield from (f"{catalogue.kind}={name} {key}".strip() for key in ["", *own])
    for name in MODELS:
        options = ModelSettings.from_table({"name": name}).options()
        yield from (f"model={name} {key}".strip() for key in ["", *options])
    yield from (f"data={name}" for name in DATASETS)
    yield from (f"node-config {key}" for key in ["name", *keys(ClientContext)] if key)
    app = tomllib.loads((DOCS.parent / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    yield from (f"run-config {key}" for key in app["config"])
    yield from (f"column {table}.csv {name}" for table in COLUMNS for name in COLUMNS[table])


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cell.replace('|', '∣') for cell in line)} |\n" for line in lines)


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def strategies():
    compared = tomllib.loads((DOCS.parent / "benchmarks/pfllib.toml").read_text())["strategy"]
    common = Strategy.dotted_keys()
    for name, cls in STRATEGIES.entries.items():
        summary = inspect.getdoc(cls).partition("\n")[0]
        paper = re.search(r" \(([^()]*\d{4})\)", summary)
        own = [
            f"{key}={value}".rstrip("=")
            for key, value, _ in listing.keys(cls, "")
            if key.partition(".")[0] not in common and "." not in key
        ]
        yield [
            f"`{name}`",
            summary.replace(paper[0], "") if paper else summary,
            paper[1] if paper else "",
            cls.uploads,
            "yes" * cls.accepts_families(),
            code(own),
            "equation" + ", PFLlib" * (name in compared),
        ]


def sections():
    commands = typer.main.get_command(cli.app).commands
    header = [
        "name",
        "idea",
        "paper",
        "a client sends",
        "different models",
        "settings",
        "checked by",
    ]
    yield "strategies.md", "strategies", table(header, strategies())
    rows = [
        [
            f"`{name}`",
            command.help.partition("\n")[0],
            code(key for key in keys(OPTIONS.get(name, Settings)) if "." not in key),
        ]
        for name, command in commands.items()
    ]
    yield "reference.md", "commands", table(["command", "what it does", "its own keys"], rows)
    rows = [
        [f"`{key}`", value and f"`{value}`", about]
        for key, value, about in listing.keys(Experiment, "")
    ]
    yield "reference.md", "keys", table(["key", "default", "meaning"], rows)
    rows = [[f"`{name}`", about, code(own)] for name, about, own in python_names()]
    yield "reference.md", "python", table(["name", "what it is", "members"], rows)


def pages():
    """Each page as it should be."""
    texts = {}
    for name, mark, content in sections():
        text = texts.get(DOCS / name) or (DOCS / name).read_text("utf-8")
        before, opening, rest = text.partition(f"<!-- generated: {mark} -->\n")
        texts[DOCS / name] = before + opening + content + rest[rest.index("<!-- end -->") :]
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
