"""The settings of local training."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from fedpeel.models import Layers
from fedpeel.settings import Settings
from fedpeel.training.augmentation import Augmentation
from fedpeel.training.optimizers import SGD, AdamW, Groups, Optimizer
from fedpeel.training.schedules import SCHEDULES, Schedule
from fedpeel.training.tasks import TASKS, Supervised, Task


class Recipe(Settings):
    task: Annotated[Task, TASKS.choice] = Supervised()
    """What is learned."""
    epochs: Annotated[int, Field(ge=1, le=100_000)] = 3
    """Passes over a client's data in a round."""
    batch_size: PositiveInt = 32
    """Samples in a training step. A remainder of up to half a batch joins the last one."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """It starts afresh in every round."""
    lr: Annotated[float, Field(ge=0, le=1e30)] = 0.01
    """The learning rate."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """Of SGD."""
    weight_decay: NonNegativeFloat = 0.0
    """The L2 penalty of SGD, or the decoupled one of AdamW."""
    schedule: Annotated[Schedule, SCHEDULES.choice] = Schedule()
    """How `lr` changes over rounds."""
    clip: PositiveFloat | None = None
    """The largest norm of a step's gradient."""
    augment: tuple[Augmentation, ...] = ()
    """Any of flip, crop and rotate, applied to training batches."""
    freeze: Layers = ()
    """Parts of the model that are never trained."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Of training's forward pass. Weights and scoring stay in fp32."""

    def new_optimizer(self, groups: Groups) -> Optimizer:
        if self.optimizer == "adamw":
            return AdamW(groups, self.weight_decay)
        return SGD(groups, self.momentum, self.weight_decay)
