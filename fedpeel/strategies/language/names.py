"""Turns a class's name into words that a text model can read."""

import tomllib
from functools import cache
from importlib import resources


def in_words(name: str) -> str:
    """Return a class's name in plain words.

    Underscores become spaces. Tiny-ImageNet names a class by its WordNet ID, such as n01443537,
    which is looked up.
    """
    return _wordnet().get(name, name).replace("_", " ")


@cache
def _wordnet() -> dict[str, str]:
    return tomllib.loads(resources.files(__package__).joinpath("wordnet.toml").read_text("utf-8"))
