"""What the server and a node say to each other, beside tensors."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict

from fedpeel.analysis import LayerValues
from fedpeel.analysis.attribution import Attribution
from fedpeel.data import Preparation
from fedpeel.runs.exhibits import Exhibit
from fedpeel.training.hardware import Machine


class Header(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Setup(Header):
    """All that a node needs in order to serve any client of a run."""

    experiment: str
    """As JSON."""
    dataset: str = ""
    """The digest of the data, once it is known."""
    folder: str = ""
    code: tuple[tuple[str, str], ...] = ()
    """The user's source files, each with its digest."""


class Request(Header):
    setup: Setup
    client: str = ""
    round: int = 0
    state: str = ""
    """The stored state to start from."""
    hook: str = ""
    continues: bool = False
    """Whether the client has already answered in this round."""
    evaluate: bool = False
    analyse: bool = False
    studied: list[str] = []
    """The clients that are to set their whole pre model aside."""
    illustrator: str = ""
    """The client that is asked for pictures along with its final model."""
    set_aside: str = ""
    """The pre model's features and parameters, for the distances."""


class Holding(Header):
    """A client, as its node describes it."""

    name: str
    domain: str
    """Empty unless all its training samples are of one."""
    class_counts: dict[str, dict[int, int]]
    """By split and class index. Samples without a label count under −1."""

    def samples(self, split: str) -> int:
        return sum(self.class_counts[split].values())


class Roster(Header):
    """A node's answer to "whom do you serve?"."""

    experiment: str
    """With the defaults that depend on the data and the node filled in."""
    dataset: str
    shares: str
    """A digest of who holds which sample."""
    clients: list[Holding]
    classes: list[str]
    domains: list[str]
    preparation: Preparation
    parameters: tuple[int, int]
    """Of the smallest client's model and of the largest."""
    client_bytes: int
    """The memory that training a client takes, roughly."""
    machine: Machine
    allotted_cores: int | None
    notes: list[str]


class Failure(Header):
    kind: Literal["error", "non-finite", "rejected", "timeout", "crashed", "input", "fatal"]
    """`input` and `fatal` are not the client's doing, so they stop the run instead."""
    message: str
    traceback: str = ""

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class Reply(Header):
    failure: Failure | None = None
    roster: Roster | None = None
    state: str = ""
    task_loss: float | None = None
    flops: int = 0
    seconds: float = 0.0
    layers: dict[str, LayerValues] = {}
    """By stage."""
    set_aside: str = ""
    attribution: Attribution = {}
    embedded: str = ""
    """The layer whose t-SNE a study's payload holds."""
    export: list[str] = []
    exhibits: list[Exhibit] = []
    unmeasured: Failure | None = None
    """Why measuring failed where the training did not."""


H = TypeVar("H", bound=Header)


@dataclass(frozen=True)
class Letter(Generic[H]):
    header: H
    payload: bytes = b""
    """The method's own tensors, or else a study's, packed."""
    counts: bytes = b""
    """What scores are computed from, packed: by stage, split and domain."""
