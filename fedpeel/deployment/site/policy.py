"""What a site allows. The file lies at the site, and no message can change it."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, PositiveInt

from fedpeel.config import Settings, code, sources
from fedpeel.errors import InputError

ANY = "*"
Output = Literal[
    "weights", "class-means", "other-tensors", "scores", "analysis", "studies", "errors"
]
OUTPUTS: tuple[Output, ...] = get_args(Output)


def _hash(text: str) -> str:
    """As `sha256sum` prints it: the file's name may follow."""
    first = "".join(text.split()[:1]).lower()
    if first != ANY and not re.fullmatch("[0-9a-f]{64}", first):
        raise ValueError(f"`{text:.80}` is no SHA-256. Give the 64 digits that `sha256sum` prints.")
    return first


def _reference(text: str) -> str:
    if text != ANY and not code.is_reference(re.sub(r":\*$", ":Name", text)):
        raise ValueError(f"`{text:.80}` is no reference. Write `module:Name` or `module:*`.")
    return text


class Policy(Settings):
    files: tuple[Annotated[str, AfterValidator(_hash)], ...] = ()
    """The SHA-256 of each of the app's files that may run here. `*`: any."""
    references: tuple[Annotated[str, AfterValidator(_reference)], ...] = ()
    """What a run may name of the code that is installed here, as `module:Name` or `module:*`."""
    strategies: tuple[str, ...] = (ANY,)
    """The methods that may run, by name or as `file.py:Name`."""
    outputs: tuple[Output, ...] = tuple(each for each in OUTPUTS if each != "errors")
    """What may leave."""
    secure_aggregation: bool = False
    """Whether an update may leave only under the masks of secure aggregation."""
    min_count: PositiveInt = 1
    """No smaller count leaves: each is rounded to a multiple of this."""
    names: tuple[str, ...] = ()
    """Classes, domains and categories that may leave though they are rare or like identifiers."""

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            return cls()
        table = sources.read_toml(path, 'A list is written `outputs = ["weights", "scores"]`.')
        try:
            return cls.from_table(table)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def approves_file(self, digest: str) -> bool:
        return not {ANY, digest}.isdisjoint(self.files)

    def approves_reference(self, reference: str) -> bool:
        """`module:*` does not reach through a module into those that it imports."""
        home, _, name = reference.rpartition(":")
        every = [f"{home}:*"] * ("." not in name)
        return not {ANY, reference, *every}.isdisjoint(self.references)

    def allows_strategy(self, name: str) -> bool:
        return not {ANY, name}.isdisjoint(self.strategies)
