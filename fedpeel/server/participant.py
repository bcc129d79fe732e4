"""What the server has received from one client in one round."""

from dataclasses import dataclass, field

from fedpeel.analysis.attribution import Attribution
from fedpeel.analysis.layers import LayerValues
from fedpeel.training.client import Profile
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
    statistics: Tree = field(default_factory=dict)
    """By stage, split and domain."""
    layers: dict[str, LayerValues] = field(default_factory=dict)
    """By stage."""
    attribution: Attribution = field(default_factory=dict)
    embedded: str = ""
    embeddings: Tree = field(default_factory=dict)
    """By stage: `labels`, `points`, and in simulation the `features` themselves."""

    @property
    def ok(self) -> bool:
        return not self.absent and self.failure is None

    @property
    def status(self) -> str:
        return "dropout" if self.absent else str(self.failure or "ok")

    def add_measurements(self, reply: Message[Reply]) -> None:
        header = reply.header
        for stage, layers in header.layers.items():
            for layer, values in layers.items():
                self.layers.setdefault(stage, {}).setdefault(layer, {}).update(values)
        for stage, splits in reply.statistics.items():
            self.statistics.setdefault(stage, {}).update(splits)
        self.attribution |= header.attribution
        if header.embedded:
            self.embedded, self.embeddings = header.embedded, reply.payload
