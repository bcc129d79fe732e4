"""What a model learns from a batch, whatever the strategy."""

from fedpeel.settings import Catalogue
from fedpeel.training.tasks.base import Objective, Task
from fedpeel.training.tasks.selfsupervised import BarlowTwins, SimCLR
from fedpeel.training.tasks.supervised import Supervised

__all__ = ["TASKS", "Objective", "Supervised", "Task"]

TASKS: Catalogue[Task] = Catalogue(
    "task", Task, {"supervised": Supervised, "simclr": SimCLR, "barlow-twins": BarlowTwins}
)
