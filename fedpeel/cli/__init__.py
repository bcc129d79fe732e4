"""The `fedpeel` command. Each subcommand imports what it needs, so that --help is instant."""

import atexit
import gc
import importlib
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedpeel.errors import InputError, RunError, failing_on_exit
from fedpeel.text import counted, printable
from fedpeel.version import __version__

if TYPE_CHECKING:
    from fedpeel.config.sources import Flat

__all__ = ["main"]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    suggest_commands=False,  # click does so already
    context_settings={"help_option_names": ["-h", "--help"]},
)
# So that `--rounds 3` reaches our parser, which says how a setting is written.
_FREE_FORM = {"ignore_unknown_options": True}


def _words(metavar: str) -> Any:
    return typer.Argument(metavar=metavar, show_default=False)


Folder = Annotated[Path, _words("DIR")]
Words = Annotated[list[str] | None, _words("[FILE.toml] [key=value ...]")]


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


@app.command(context_settings=_FREE_FORM)
def run(words: Words = None) -> None:
    """Run one experiment. With no arguments, the demo.

    \b
    fedpeel run data=cifar10 partition=dirichlet partition.alpha=0.1 model=cnn
    fedpeel run experiment.toml strategy=fedprox strategy.mu=0.1
    """
    from fedpeel.api import launch
    from fedpeel.experiment import Experiment

    _own_the_process()
    launch(Experiment.from_flat(_settings(words)), may_fork=True)


@app.command(context_settings=_FREE_FORM)
def resume(folder: Folder, words: Annotated[list[str] | None, _words("[rounds=N]")] = None) -> None:
    """Continue a stopped run, or extend a finished one."""
    from fedpeel.api import launch
    from fedpeel.config.sources import parse_words
    from fedpeel.server.resume import experiment_to_resume

    _own_the_process()
    launch(
        experiment_to_resume(folder.resolve(), parse_words(words or [])), resume=True, may_fork=True
    )


@app.command(context_settings=_FREE_FORM)
def compare(words: Words = None) -> None:
    """Run every combination, and write one report.

    Given again, the command does only what is left.

    \b
    fedpeel compare strategy=local,fedavg,fedbn seed=0,1,2
    fedpeel compare strategy=fedavg,fedprox strategy.mu=0.01,0.1 data.validation=0.2
    """
    from fedpeel.comparison.runner import launch

    _own_the_process()
    if failures := launch(_settings(words)).failures:
        raise RunError(f"{counted(len(failures), 'run')} failed, and the report has the others.")


@app.command(context_settings=_FREE_FORM)
def report(words: Annotated[list[str], _words("DIR [DIR ...] [key=value ...]")]) -> None:
    """Rebuild a report, or compare finished runs.

    A comparison takes the keys out, target, across and best-round.
    """
    from fedpeel.cli.commands.report import report_on

    report_on(words)


@app.command("list")
def list_(
    kind: Annotated[str, _words("strategies|models|datasets|rules|partitions|settings|...")],
    name: Annotated[str | None, _words("[NAME]")] = None,
) -> None:
    """List what there is. With a name, show its settings."""
    from fedpeel.cli.commands.listing import lines

    print("\n".join(lines(kind, name)))


@app.command(context_settings=_FREE_FORM)
def data(words: Words = None) -> None:
    """Show the data and its split, without training.

    With out=FILE.json, also save the partition. partition=FILE.json uses it again.
    """
    from fedpeel.cli.commands.data import show_data

    show_data(_settings(words))


def _on_a_folder(name: str, usage: str, about: str) -> None:
    def command(folder: Folder, words: Annotated[list[str] | None, _words(usage)] = None) -> None:
        getattr(importlib.import_module(f"fedpeel.cli.commands.{name}"), name)(folder, words or [])

    app.command(name, help=about, context_settings=_FREE_FORM)(command)


_on_a_folder(
    "predict",
    "INPUT ... [client=NAME] [out=FILE.csv]",
    "Classify files with a run's model, as CSV with each class's probability.",
)
_on_a_folder(
    "evaluate", "data=PATH [client=NAME] [split=all]", "Score a run's model on other data."
)
_on_a_folder(
    "export",
    "[client=NAME] [out=FILE.onnx]",
    "Save a run's model as ONNX, with its preprocessing and class names.",
)
_on_a_folder(
    "probe",
    "[data=PATH] [labels=[1,0.1,0.01]] [client=NAME] [per-client=true] [common-test=true] "
    "[protocol=l-dawa] [fine-tune=true] [epochs=100]",
    "Fit linear probes to a run's features, beside the untrained network's.",
)
_on_a_folder(
    "landscape",
    "[points=15] [samples=512]",
    "Draw the loss around the global model's path. The run needs history=1.",
)
_on_a_folder(
    "enrol",
    "[sites=[A,B]] [all=true] [server=HOST] [hosts=[NAME]] [superlink=HOST:PORT]",
    "Make a deployment's certificates and each site's folder, and register the sites.",
)
_on_a_folder("revoke", "sites=[A,B]", "Shut sites out of a deployment.")
_on_a_folder(
    "submit",
    "[FILE.toml] [key=value ...] [resume=NAME] [app=DIR]",
    "Run an experiment on a deployment's sites.",
)
_on_a_folder("status", "[stop=SUBMISSION]", "Show a deployment's sites and runs.")

site = typer.Typer(no_args_is_help=True, help="Run and inspect one site of a deployment.")
app.add_typer(site, name="site")


def _at_a_site(name: str, usage: str, about: str) -> None:
    def command(words: Annotated[list[str] | None, _words(f"[DIR] {usage}")] = None) -> None:
        os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
        getattr(importlib.import_module("fedpeel.cli.commands.site"), name)(words or [])

    site.command(name, help=about, context_settings=_FREE_FORM)(command)


_at_a_site("check", "[data=PATH] [task=NAME]", "Test the data, GPU, connection, clock and keys.")
_at_a_site("start", "[data=PATH] [state=DIR]", "Answer the server, within the site's policy.")
_at_a_site("log", "[run=NAME]", "Show every message: its run, its code, and what left.")
_at_a_site("purge", "run=NAME", "Delete all that the site holds of a run, and leave that run.")


@app.command()
def doctor() -> None:
    """Test this machine in about a minute: its GPU, its results and its speed.

    Paste the output into a bug report.
    """
    from fedpeel.doctor import examine

    _own_the_process()
    if failed := examine(lambda line: print(printable(line), flush=True)):
        raise RunError(f"{counted(failed, 'test')} failed.")


@app.command()
def new(folder: Folder) -> None:
    """Write a small Flower app with a strategy of your own to start from."""
    from fedpeel.cli.commands.new import write_app

    write_app(folder)


def _settings(words: list[str] | None) -> "Flat":
    from fedpeel.config.sources import parse_words
    from fedpeel.experiment import gather

    rest = list(words or [])
    first = rest[0] if rest else ""
    if first and Path(first[:255]).is_dir():
        raise InputError(f"{first} is a folder: write data={first}, or name a TOML file.")
    is_file = ("=" not in first and "." in first[1:]) or Path(first[:255]).is_file()
    file = Path(rest.pop(0)) if is_file else None
    return gather(file, parse_words(rest))


def _own_the_process() -> None:
    from fedpeel.training.hardware import keep_freed_memory

    keep_freed_memory()
    atexit.register(gc.freeze)  # or Python's last collections take seconds


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def main() -> None:
    """Exit status: 0 done, 1 failed while running, 2 bad input."""
    import click

    for number in (signal.SIGINT, signal.SIGTERM):  # a script's background job ignores the first
        signal.signal(number, _interrupt)
    if "" not in sys.path and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # for module:Name
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    gc.set_threshold(max(50_000, gc.get_threshold()[0]))  # or it slows the import of torch
    command = typer.main.get_command(app)
    try:
        with command.make_context("fedpeel", sys.argv[1:]) as context, failing_on_exit():
            command.invoke(context)
    except click.exceptions.Exit as finished:
        sys.exit(finished.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except BrokenPipeError:
        sys.exit(1)
    except (InputError, RunError, OSError, KeyboardInterrupt) as error:
        lines = [f"error: {str(error) or 'Interrupted.'}", *getattr(error, "__notes__", ())]
        for line in "\n".join(lines).splitlines():
            print(printable(line), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
