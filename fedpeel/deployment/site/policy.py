"""A site's policy.toml. The file is kept at the site, and no message can change it."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from fedpeel.config import Settings, code, sources
from fedpeel.errors import InputError

ANY = "*"
FEWEST_SAMPLES = 5
Output = Literal[
    "weights", "class-means", "other-tensors", "sums",
    "scores", "analysis", "studies", "points", "errors",
]  # fmt: skip
OUTPUTS: tuple[Output, ...] = get_args(Output)


def _hash(text: str) -> str:
    """Return the hash in a line that `sha256sum` printed, where a file's name may follow it."""
    first = "".join(text.split()[:1]).lower()
    if first != ANY and not re.fullmatch("[0-9a-f]{64}", first):
        raise InputError(
            f"`{text:.80}` is not a SHA-256. Give the 64 digits that `sha256sum` prints.",
            code="site.bad-policy",
        )
    return first


def _reference(text: str) -> str:
    if text != ANY and not code.is_reference(re.sub(r":\*$", ":Name", text)):
        raise InputError(
            f"`{text:.80}` is not a reference. Write `module:Name` or `module:*`.",
            code="site.bad-policy",
        )
    return text


def _fingerprint(text: str) -> str:
    if text != ANY and not re.fullmatch("[0-9a-f]{32}", text.strip().lower()):
        raise InputError(
            f"`{text:.80}` is not a roster's fingerprint. `fedpeel site check` shows it.",
            code="site.bad-policy",
        )
    return text.strip().lower()


class Budget(Settings):
    """The differential privacy that a site demands, of all its runs together."""

    epsilon: Annotated[float, Field(ge=0.05, le=1000)]
    delta: Annotated[float, Field(ge=1e-12, lt=1)] = 1e-5
    unit: Literal["patient", "sample"] = "patient"
    """What is protected: all rows with one value of the site's `data.group`, or each row."""


class Policy(Settings):
    """The code that may run at a site, and the outputs that may leave it."""

    roster: Annotated[str, AfterValidator(_fingerprint)] | None = None
    """The fingerprint of the roster that the site trusts. `*` trusts whichever is in its folder."""
    files: tuple[Annotated[str, AfterValidator(_hash)], ...] = ()
    """The SHA-256 of each of the app's files that may run here. `*` approves any file."""
    references: tuple[Annotated[str, AfterValidator(_reference)], ...] = ()
    """The installed code that a run may name, as `module:Name` or `module:*`."""
    strategies: tuple[str, ...] = (ANY,)
    """The methods that may run, by name or as `file.py:Name`."""
    outputs: tuple[Output, ...] = tuple(
        each for each in OUTPUTS if each not in ("sums", "points", "errors")
    )
    """The kinds of output that may leave the site."""
    secure_aggregation: bool = False
    """Whether an update may leave only under the masks of secure aggregation."""
    min_count: PositiveInt = FEWEST_SAMPLES
    """The smallest count that may leave. Each count is rounded to a multiple of it."""
    names: tuple[str, ...] = ()
    """Class, domain and category names that may leave, even if rare or like identifiers."""
    dp: Budget | None = None
    trains: bool = True
    """With `false`, the site only tests the global model, on all its samples."""
    public_data: bool = False
    """Whether the data is no secret. Only then can `min-count` be below 5."""

    @model_validator(mode="after")
    def _settle(self) -> Self:
        """Apply the smallest `min-count`, and remove the outputs that depend on a missing one."""
        if not self.public_data:
            vars(self)["min_count"] = max(self.min_count, FEWEST_SAMPLES)
        unwanted = set() if "analysis" in self.outputs else {"studies", "points"}
        if self.min_count > 1 or "studies" not in self.outputs:
            unwanted.add("points")
        vars(self)["outputs"] = tuple(each for each in self.outputs if each not in unwanted)
        return self

    def without_analysis(self) -> Self:
        outputs = [each for each in self.outputs if each != "analysis"]
        return self.from_table(self.as_table() | {"outputs": outputs})

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the policy in `path`, or the default policy if there is no such file."""
        if not path.exists():
            return cls()
        table = sources.read_toml(path, 'A list is written `outputs = ["weights", "scores"]`.')
        try:
            return cls.from_table(table)
        except InputError as error:
            raise InputError(f"{path}: {error}", code=error.code) from None

    def approves_file(self, digest: str) -> bool:
        return ANY in self.files or digest in self.files

    def approves_reference(self, reference: str) -> bool:
        """Return whether a run may name this installed code.

        `module:*` covers no dotted name, which could reach into the modules that `module` imports.
        """
        home, _, name = reference.rpartition(":")
        if ANY in self.references or reference in self.references:
            return True
        return "." not in name and f"{home}:*" in self.references

    def allows_strategy(self, name: str) -> bool:
        return ANY in self.strategies or name in self.strategies
