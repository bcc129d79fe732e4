"""What the server has received from one client in one round."""

from dataclasses import dataclass, field

from fedpeel.analysis.attribution import Restorations
from fedpeel.analysis.layers import LayerValues
from fedpeel.analysis.paired import Discordant, Paired
from fedpeel.training.client import Profile
from fedpeel.training.noise import Mechanism
from fedpeel.transport.messages import Failure, Message, Reply
from fedpeel.trees import Tree


@dataclass
class Participant:
    who: Profile
    state: str
    """The name of the state that its next request starts from."""
    absent: bool = False
    failure: Failure | None = None
    task_loss: float | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    flops: int = 0
    seconds: float = 0.0
    pre_state: str = ""
    secrets: str = ""
    mechanism: Mechanism | None = None
    statistics: Tree = field(default_factory=dict)
    """By stage, split and domain."""
    layers: dict[str, LayerValues] = field(default_factory=dict)
    """By stage."""
    discordant: Discordant | Paired | None = None
    """From pre to post, on the test split."""
    restorations: Restorations | None = None
    decomposition: Restorations | None = None
    embedded: str = ""
    embeddings: Tree = field(default_factory=dict)
    """By stage: `labels`, `points`, and in simulation the `features` themselves."""

    @property
    def ok(self) -> bool:
        return not self.absent and self.failure is None

    @property
    def status(self) -> str:
        return "dropout" if self.absent else str(self.failure or "ok")

    def drop(self, failure: Failure) -> None:
        """After it has trained. Its pre model then has no post model to be set against."""
        self.failure, self.statistics, self.layers = failure, {}, {}

    def add_measurements(self, reply: Message[Reply]) -> None:
        header = reply.header
        for stage, layers in header.layers.items():
            for layer, values in layers.items():
                self.layers.setdefault(stage, {}).setdefault(layer, {}).update(values)
        for stage, splits in reply.statistics.items():
            self.statistics.setdefault(stage, {}).update(splits)
        self.discordant = header.discordant or header.paired or self.discordant
        self.restorations = header.restorations or self.restorations
        self.decomposition = header.decomposition or self.decomposition
        if header.embedded:
            self.embedded, self.embeddings = header.embedded, reply.payload
