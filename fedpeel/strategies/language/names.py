"""A class's name as a text model should read it."""

import tomllib
from functools import cache
from importlib import resources


def in_words(name: str) -> str:
    """Tiny-ImageNet as it is published names a class by its WordNet ID, such as n01443537."""
    return _wordnet().get(name, name).replace("_", " ")


@cache
def _wordnet() -> dict[str, str]:
    return tomllib.loads(resources.files(__package__).joinpath("wordnet.toml").read_text("utf-8"))
