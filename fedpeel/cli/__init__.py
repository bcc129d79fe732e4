"""The `fedpeel` command and its subcommands.

A subcommand imports what it needs only when it runs, so that `fedpeel --help` is instant.
"""

import os
import pkgutil
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from fedpeel.cli import process, usage
from fedpeel.errors import InputError, RunError
from fedpeel.text import counted, printable
from fedpeel.version import __version__

if TYPE_CHECKING:
    from fedpeel.config.sources import Flat

__all__ = ["main"]

F = TypeVar("F", bound=Callable[..., None])
_COMMANDS = "fedpeel.cli.commands"

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    suggest_commands=False,  # click does so already
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _argument(metavar: str) -> Any:
    return typer.Argument(metavar=metavar, show_default=False)


Folder = Annotated[Path, _argument("DIR")]
ExperimentWords = Annotated[list[str] | None, _argument("[FILE.toml] [key=value ...]")]


def _command(
    name: str, *settings: str, about: str | None = None, group: typer.Typer = app
) -> Callable[[F], F]:
    """Register a subcommand. `settings` names the classes of its own keys, as `module:Name`."""
    # With this, `--rounds 3` reaches our parser, which says how a setting is written.
    free_form = {"ignore_unknown_options": True}
    return group.command(name, cls=usage.taking(*settings), help=about, context_settings=free_form)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fedpeel {__version__}")
        raise typer.Exit


@app.callback()
def _fedpeel(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Federated learning that shows what aggregation does to every layer of a model.

    Start with `fedpeel run`. `fedpeel list settings` shows every key.
    """


@_command("run")
def run(words: ExperimentWords = None) -> None:
    """Run one experiment. With no arguments, run the demo.

    \b
    fedpeel run data=cifar10 partition=dirichlet partition.alpha=0.1 model=cnn
    fedpeel run experiment.toml strategy=fedprox strategy.mu=0.1
    """
    from fedpeel.api import launch
    from fedpeel.experiment import Experiment

    process.tune_for_training()
    launch(Experiment.from_flat(_settings(words)), may_fork=True)


@_command("resume")
def resume(
    folder: Folder, words: Annotated[list[str] | None, _argument("[key=value ...]")] = None
) -> None:
    """Continue a stopped run, or extend a finished one.

    \b
    fedpeel resume runs/NAME rounds=100
    """
    from fedpeel.api import launch
    from fedpeel.config.sources import parse_words
    from fedpeel.server.resume import experiment_to_resume

    process.tune_for_training()
    experiment = experiment_to_resume(folder.resolve(), parse_words(words or []))
    launch(experiment, resume=True, may_fork=True)


@_command("compare", "fedpeel.comparison.runner:CompareOptions")
def compare(words: ExperimentWords = None) -> None:
    """Run every combination of the given values, and write one report.

    If you repeat the command, it runs only what has not finished.

    \b
    fedpeel compare strategy=local,fedavg,fedbn seed=0,1,2
    fedpeel compare strategy=fedavg,fedprox strategy.mu=0.01,0.1 data.validation=0.2
    """
    from fedpeel.comparison.runner import launch

    process.tune_for_training()
    if failures := launch(_settings(words)).failures:
        raise RunError(
            f"{counted(len(failures), 'run')} failed, and the report has the others.",
            code="comparison.runs-failed",
        )


@_command("report", "fedpeel.comparison.index:Options")
def report(words: Annotated[list[str], _argument("DIR [DIR ...]")]) -> None:
    """Rebuild a report, or compare finished runs.

    The settings apply only to a comparison.
    """
    from fedpeel.cli.commands.report import report_on

    report_on(words)


@app.command("list", cls=usage.taking())
def list_(
    kind: Annotated[str, _argument("strategies|models|datasets|rules|partitions|settings|...")],
    name: Annotated[str | None, _argument("[NAME]")] = None,
) -> None:
    """List the strategies, models, data sets or other choices.

    With a NAME, show that one's description and settings.
    """
    from fedpeel.cli.commands.listing import lines

    print("\n".join(lines(kind, name)))


@_command("data")
def data(words: ExperimentWords = None) -> None:
    """Show the data and its split, without training.

    With out=FILE.json, also save the partition. A run reuses it with partition=FILE.json.
    """
    from fedpeel.cli.commands.data import show_data

    show_data(_settings(words))


def _add_folder_command(name: str, about: str, arguments: str = "") -> None:
    """Register `fedpeel NAME DIR`, whose module has a function `NAME` and a class `NameOptions`."""
    module = f"{_COMMANDS}.{name}"

    @_command(name, f"{module}:{name.title()}Options", about=about)
    def command(
        folder: Folder, words: Annotated[list[str] | None, _argument(arguments)] = None
    ) -> None:
        pkgutil.resolve_name(f"{module}:{name}")(folder, words or [])


_add_folder_command("predict", "Apply a run's model to files, and write CSV.", "INPUT [INPUT ...]")
_add_folder_command("evaluate", "Score a run's model on other data.")
_add_folder_command("export", "Save a run's model as ONNX, with its preprocessing and class names.")
_add_folder_command("probe", "Fit linear probes to a run's features and to untrained features.")
_add_folder_command(
    "landscape", "Draw the loss around the global model's path. The run needs history=1."
)
_add_folder_command(
    "enrol", "Make a deployment's certificates and each site's folder, and register the sites."
)
_add_folder_command("keys", "Make a site's or an operator's keys, on its own machine.")
_add_folder_command("revoke", "Shut sites out of a deployment.")
_add_folder_command(
    "submit", "Run an experiment on a deployment's sites.", "[FILE.toml] [key=value ...]"
)
_add_folder_command("status", "Show a deployment's sites and runs.")

site = typer.Typer(no_args_is_help=True, help="Run and inspect one site of a deployment.")
app.add_typer(site, name="site")


def _add_site_command(name: str, about: str, *options: str) -> None:
    """Register `fedpeel site NAME`, which takes the keys of site.toml besides its `options`."""
    module = f"{_COMMANDS}.site"
    settings = [f"{module}:{each}" for each in options]
    settings.append("fedpeel.deployment.site.settings:SiteSettings")

    @_command(name, *settings, about=about, group=site)
    def command(words: Annotated[list[str] | None, _argument("[DIR]")] = None) -> None:
        os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
        pkgutil.resolve_name(f"{module}:{name}")(words or [])


_add_site_command("check", "Test the site, and show all that it would send.", "CheckOptions")
_add_site_command("start", "Answer the server, within the site's policy.")
_add_site_command("log", "Show each message's run and code, and what was sent.", "LogOptions")
_add_site_command("purge", "Delete the site's files of a run, and leave that run.", "PurgeOptions")


@app.command(cls=usage.taking())
def doctor() -> None:
    """Test this machine in about a minute: its GPU, its results and its speed.

    Paste the output into a bug report.
    """
    from fedpeel.doctor import examine

    process.tune_for_training()
    if failed := examine(lambda line: print(printable(line), flush=True)):
        raise RunError(f"{counted(failed, 'test')} failed.", code="command.checks-failed")


@app.command(cls=usage.taking())
def new(folder: Folder) -> None:
    """Write a small Flower app with a strategy of your own to start from."""
    from fedpeel.cli.commands.new import write_app

    write_app(folder)


def _settings(words: list[str] | None) -> "Flat":
    """Return the settings that `[FILE.toml] [key=value ...]` stands for."""
    from fedpeel.config.sources import parse_words
    from fedpeel.experiment import gather

    rest = list(words or [])
    first = rest[0] if rest else ""
    path = Path(first[:255])  # the file system raises an error for a longer name
    if first and path.is_dir():
        raise InputError(
            f"{first} is a folder: write data={first}, or name a TOML file.",
            code="command.bad-argument",
        )
    is_file = ("=" not in first and "." in first[1:]) or path.is_file()
    file = Path(rest.pop(0)) if is_file else None
    return gather(file, parse_words(rest))


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def main() -> None:
    """Run the command line. Its exit status is 0 on success, 1 on a failure and 2 on bad input."""
    # A script's background job ignores SIGINT unless a handler is set.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    process.set_up()
    process.execute(typer.main.get_command(app))
