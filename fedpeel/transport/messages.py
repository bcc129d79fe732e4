"""What the server and a client send each other: a typed header, and trees of tensors."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from fedpeel.analysis.attribution import Restorations
from fedpeel.analysis.layers import LayerValues
from fedpeel.analysis.paired import Discordant, Paired
from fedpeel.data import Preparation
from fedpeel.data.statistics import Summary
from fedpeel.data.targets import strata
from fedpeel.errors import InputError, RunError
from fedpeel.runs.attachments import Exhibit
from fedpeel.runs.training_path import TrainingPath
from fedpeel.training.hardware import Machine
from fedpeel.training.noise import Mechanism
from fedpeel.trees import Tree

# The kinds of request, as Flower's message types.
DESCRIBE, REGISTER, TRAIN = "query", "query.register", "train"
EVALUATE, STUDY, EXPORT = "evaluate", "evaluate.study", "evaluate.export"
SHARE, MASK, UNMASK = SECURE = "train.share", "train.mask", "train.unmask"
INHERITS = "inherits"
"""Marks a first state whose model a site is to replace with its own from `Setup.init`."""


class Header(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Agreement(Header):
    """What the sites of a deployed run have in common."""

    sites: tuple[tuple[str, str], ...]
    """Each one's name and the digest of its data, in the order of their indices."""
    classes: tuple[str, ...]
    domains: tuple[str, ...]
    preparation: Preparation
    model_files: tuple[tuple[str, str], ...] = ()
    """The texts that describe a Hugging Face model, by file name."""


class Setup(Header):
    """All that a node needs in order to serve any client of a run."""

    experiment: str
    """As JSON."""
    dataset: str = ""
    """The digest of the data, once it is known."""
    folder: str = ""
    """Where clients' states lie: a path, or at a site a name. Empty: they come in messages."""
    agreement: Agreement | None = None
    code: tuple[tuple[str, str], ...] = ()
    """The user's source files, each with its digest."""
    inline: bool = False
    """Whether the server is in the same process. It then stores what a client would."""
    frozen: str = ""
    """The stored frozen weights, where a node cannot build them by itself."""
    tokenizer: str | None = None
    """The model's, for a site that registers. Later it is in the agreement."""
    planned: str = ""
    """For a site that registers, the whole experiment, of which `experiment` is the data's part."""
    init: str = ""
    """The name at the sites of the deployed run that this one starts from."""


class Request(Header):
    setup: Setup
    client: str = ""
    round: int = 0
    state: str = ""
    """The stored state to start from."""
    committed: list[str] = []
    """The client's states that a site must not delete."""
    left_out: list[str] = []
    """The frozen `weights` that the payload had. The receiver puts its own in their place."""
    hook: str = ""
    continues: bool = False
    """Whether the client has already answered in this round."""
    evaluate: bool = False
    analyse: bool = False
    studied: list[str] = []
    """The clients that are to keep their whole pre model for the studies."""
    illustrator: str = ""
    """The client that is asked for pictures along with its final model."""
    pre_state: str = ""
    """What the pre model got right, and its features and parameters for the distances."""
    class_shares: list[float] = []
    """The population's, where the request needs them."""
    mechanism: Mechanism | None = None
    """Of DP-SGD: what the client's training in this round has been charged."""
    secrets: str = ""
    """What the last step of a secure aggregation has left."""
    path: TrainingPath = TrainingPath()
    """What the workers, or this site, have reported so far."""


class ClientInfo(Header):
    """A client, as its node describes it."""

    name: str
    domain: str
    """Empty unless all its training samples are of one."""
    class_counts: dict[str, dict[int, int]]
    """By split and class index. Samples without a label count under −1."""

    def samples(self, split: str) -> int:
        return sum(self.class_counts[split].values())


class Registration(Header):
    """What a site tells the server before a run. Its indices are into its own classes."""

    info: ClientInfo
    dataset: str
    classes: list[str]
    domains: list[str]
    preparation: Preparation
    """Of a table, with nothing fitted. A tokenizer is named by `tokenizer_digest`."""
    summary: Summary
    analysis: bool
    warnings: int
    notes: list[str] = []
    """What else its policy keeps at home or alters."""


def tokenizer_digest(tokenizer: str) -> str:
    """Return the name that a site's reply uses for the tokenizer that the server sent.

    Flower sends a header in one piece, and a large tokenizer would exceed the proxy's limit.
    """
    return f"sha256:{hashlib.sha256(tokenizer.encode()).hexdigest()}"


class Population(Header):
    """All clients of a run, and the experiment as it was fitted to their data."""

    experiment: str
    """With the defaults that depend on the data and the node filled in."""
    dataset: str
    shares: str
    """A digest of who holds which sample."""
    clients: list[ClientInfo]
    classes: list[str]
    domains: list[str]
    preparation: Preparation
    parameters: tuple[int, int]
    """Of the smallest client's model and of the largest."""
    client_bytes: int
    """The memory that training a client takes, roughly."""
    step_bytes: int
    """Of that, the weights and one batch's activations."""
    machine: Machine
    allotted_cores: int | None
    notes: list[str]
    guesses: list[str] = []
    agreement: Agreement | None = None
    """Of a deployed run."""
    layout: Preparation | None = None
    """Its sites' samples, with nothing fitted."""
    nodes: dict[str, int] = {}
    """Where each site answered from. One that is not connected has no entry."""

    @property
    def strata(self) -> list[str]:
        """What the clients' `class_counts` are of."""
        return strata(self.preparation.target_kind, self.classes)

    def class_shares(self) -> list[float]:
        """Of all training samples, to two digits: they go to sites, which are to learn no count."""
        counts: Counter[int] = Counter()
        for client in self.clients:
            counts.update(client.class_counts["train"])
        labelled = [counts[label] for label in range(len(self.classes))]
        return [float(f"{count / max(1, sum(labelled)):.2g}") for count in labelled]


FailureKind = Literal[
    "error", "non-finite", "rejected", "timeout", "crashed", "offline", "refused", "input", "fatal"
]


class Failure(Header):
    kind: FailureKind
    """`input` and `fatal` are not the client's doing, so they stop the run instead."""
    message: str
    code: str = ""
    """The code of the error behind it, if that is one of fedpeel's."""
    traceback: str = ""
    at_site: str = Field("", exclude=True)
    """For a site's own log. It is never sent."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"

    def as_error(self) -> InputError | RunError:
        """Return the error that stops the run because of this failure."""
        kind = InputError if self.kind == "input" else RunError
        return kind(self.message, code=self.code or f"client.{self.kind}")


class Reply(Header):
    failure: Failure | None = None
    site: str = ""
    """The name that a site gives itself, where a failure leaves no registration to say it."""
    population: Population | None = None
    registration: Registration | None = None
    state: str = ""
    left_out: list[str] = []
    task_loss: float | None = None
    flops: int = 0
    seconds: float = 0.0
    layers: dict[str, LayerValues] = {}
    """By stage."""
    pre_state: str = ""
    secrets: str = ""
    discordant: Discordant | None = None
    paired: Paired | None = None
    """In its place, where a sample is not just right or wrong."""
    restorations: Restorations | None = None
    decomposition: Restorations | None = None
    """The models that split the loss into its causes, and the remedies."""
    embedded: str = ""
    """The layer whose t-SNE a study's payload holds."""
    export: list[str] = []
    exhibits: list[Exhibit] = []
    unmeasured: Failure | None = None
    """Why measuring failed where the training did not."""
    notes: list[str] = []
    """What the user should see once in a run, however many clients say it."""
    path: TrainingPath | None = None


H = TypeVar("H", bound=Header)


@dataclass(frozen=True)
class Message(Generic[H]):
    """Its tensors are no views of a model, and a request's may be shared: nobody changes those."""

    header: H
    payload: Tree = field(default_factory=dict)
    """The method's own tensors, or else a study's."""
    statistics: Tree = field(default_factory=dict)
    """What the task's scores are computed from: by stage, split and domain."""
    states: Tree = field(default_factory=dict)
    """Inline, the `state`, `pre_state` and `secrets` themselves, where they have no file."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Stored states, for a receiver that has another disk."""
    node_config: Mapping[str, object] = field(default_factory=dict)
    """The --node-config of the site that it has reached. It is never sent."""


def failed(kind: FailureKind, message: str, traceback: str = "") -> Message[Reply]:
    return Message(Reply(failure=Failure(kind=kind, message=message, traceback=traceback)))


class Progress(Protocol):
    """What a transport calls while it waits."""

    def progress(self, activity: str, done: int, total: int) -> None: ...
    def waiting(self, awaited: str, waited: float, limit: float) -> None: ...
