"""A command's usage line and help, derived from the settings that the command takes."""

import pkgutil
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click
from typer.core import TyperCommand

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo


def taking(*references: str) -> type[TyperCommand]:
    """Return a command class that shows the keys of these `Settings` classes.

    Each class is named as `module:Name`. It is imported only when this command's usage is shown,
    because most of them import torch, which `fedpeel --help` must not wait for.
    """

    class Command(TyperCommand):
        def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
            arguments = [each.metavar for each in self.params if each.metavar]
            return [*arguments, *(word for word, _ in _settings(references))]

        def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
            # click would break a line at the hyphen in a key.
            line = " ".join(["Usage:", ctx.command_path, *self.collect_usage_pieces(ctx)])
            lines = textwrap.wrap(
                line, formatter.width, subsequent_indent=" " * 7, break_on_hyphens=False
            )
            formatter.write("\n".join(lines) + "\n")

        def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
            rows = [(_unbracketed(word), about) for word, about in _settings(references)]
            if rows:
                with formatter.section("Settings"):
                    formatter.write_dl(rows)

    return Command


def _settings(references: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield each key as `key=VALUE`, in brackets if it is optional, and its description."""
    for settings in map(pkgutil.resolve_name, references):
        needed_first = sorted(settings.model_fields.items(), key=lambda at: not at[1].is_required())
        for name, field in needed_first:
            if hasattr(type(field.default), "model_fields"):  # a table of further settings
                word = f"{field.alias}.KEY=VALUE"
            else:
                word = f"{field.alias}={_example(name, field)}"
            about = " ".join(settings.description_of(name).split())
            yield word if field.is_required() else f"[{word}]", about


def _example(name: str, field: "FieldInfo") -> Any:
    """Return a value to show: the field's own example, its choices, or its default."""
    if field.examples:
        return field.examples[0]
    if isinstance(field.default, bool):
        return "false" if field.default else "true"
    for annotation in (field.annotation, *get_args(field.annotation)):
        if get_origin(annotation) is Literal:
            return "|".join(get_args(annotation))
    if isinstance(field.default, int | float | str):
        return field.default
    return name.upper()


def _unbracketed(word: str) -> str:
    return word[1:-1] if word.startswith("[") else word
