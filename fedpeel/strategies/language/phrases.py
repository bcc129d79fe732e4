"""Phrases that describe each class: from a file, shipped with fedpeel, or written by a model."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import PositiveFloat, field_validator, model_validator

from fedpeel.config import Settings
from fedpeel.config.sources import read_toml
from fedpeel.errors import InputError
from fedpeel.strategies.language import writers
from fedpeel.strategies.language.names import in_words
from fedpeel.text import listed

Phrases = dict[str, list[str]]
_LAYOUT = 'Give each class a line such as `dog = ["floppy ears", "a wet nose"]`.'


class PhraseSource(Settings):
    """Where the phrases that describe each class come from."""

    file: str | None = None
    """A TOML file with a list of phrases for each class. Default: fedpeel's own phrases."""
    writer: str | None = None
    """A language model to write them: a Hugging Face name, a folder, or its name at `url`."""
    url: str | None = None
    """An OpenAI-compatible address, like http://localhost:8000/v1. Its key is $FEDPEEL_API_KEY."""
    timeout: PositiveFloat = 120.0
    """The seconds to wait for one answer from the writer."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if "@" in url or parts.query or parts.fragment:
            raise ValueError(
                "the address is saved with the run, so it may hold no key or query. "
                "Put the key in $FEDPEEL_API_KEY."
            )
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("give an address such as http://localhost:8000/v1.")
        return url

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if self.file and self.writer:
            raise ValueError("give a `file` or a `writer`, not both.")
        if self.url and not self.writer:
            raise ValueError("name the model at that address as the `writer`.")
        return self

    def of(self, classes: Sequence[str]) -> tuple[Phrases, str]:
        """Return each class's phrases, and a sentence that says where they come from."""
        if self.writer:
            written = writers.write(classes, self.writer, self.url, self.timeout)
            return written, f"Model-written, by {self.writer}."
        if self.file:
            return _from_file(Path(self.file), classes), f"From {Path(self.file).name}."
        shipped = resources.files(__package__).joinpath("shipped.toml").read_text("utf-8")
        for name, table in tomllib.loads(shipped).items():
            if len(found := _matched(table, classes)) == len(classes):
                return found, f"Model-written: the phrases that fedpeel ships for {name}."
        raise InputError(
            f"fedpeel has no phrases for the classes {listed(classes, 4)}. Set "
            f"strategy.phrases.file to a TOML file, or strategy.phrases.writer to a language "
            f"model. {_LAYOUT}",
            code="strategy.no-phrases",
        )


def as_toml(phrases: Mapping[str, Sequence[str]], origin: str) -> str:
    """Return the phrases as the text of a file that `strategy.phrases.file` can read."""

    def quoted(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    lines = [f"{quoted(name)} = {quoted(own)}" for name, own in phrases.items()]
    heading = f"# {' '.join(origin.split())} To change them, set strategy.phrases.file to a copy."
    return "\n".join([heading, *lines, ""])


def _from_file(path: Path, classes: Sequence[str]) -> Phrases:
    table = read_toml(path, _LAYOUT)
    for name, own in table.items():
        texts = isinstance(own, list) and all(isinstance(each, str) for each in own)
        if not (texts and "".join(own).strip()):
            raise InputError(
                f"{path}: `{name}` is not a list of phrases. {_LAYOUT}", code="strategy.bad-phrases"
            )
    found = _matched(table, classes)
    if missing := [name for name in classes if name not in found]:
        raise InputError(
            f"{path} has no phrases for {listed(missing)}. {_LAYOUT}", code="strategy.no-phrases"
        )
    return found


def _matched(table: Mapping[str, Any], classes: Sequence[str]) -> Phrases:
    """Return the phrases of each class that has an entry in the table.

    An exact name is preferred. Otherwise case, spaces, hyphens and underscores are ignored, so the
    class `Back Pack` matches the entry `backpack`.
    """

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.casefold())

    loose = {plain(name): own for name, own in table.items()}
    found = {
        name: table.get(name) or loose.get(plain(name)) or loose.get(plain(in_words(name)))
        for name in classes
    }
    return {
        name: [" ".join(phrase.split()) for phrase in own if phrase.strip()]
        for name, own in found.items()
        if own
    }
