"""The words of a command that uses a run's model."""

from typing import TypeVar

from fedpeel.config import Settings, sources
from fedpeel.experiment import gather


class ModelOptions(Settings):
    client: str | None = None


S = TypeVar("S", bound=Settings)


def options_from(words: list[str], kind: type[S]) -> S:
    flat = gather(
        None, sources.parse_words(word for word in words if not word.startswith("client="))
    )
    # A client's name is text, even if it looks like a number or holds a comma.
    flat |= dict(word.split("=", 1) for word in words if word.startswith("client="))
    return kind.from_table(sources.nest(flat))
