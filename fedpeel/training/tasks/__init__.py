"""What a model learns from a batch, whatever the strategy."""

from fedpeel.settings import Catalogue
from fedpeel.training.tasks.base import Objective, Task
from fedpeel.training.tasks.multilabel import Multilabel
from fedpeel.training.tasks.regression import Regression
from fedpeel.training.tasks.segmentation import Segmentation
from fedpeel.training.tasks.selfsupervised import BarlowTwins, SimCLR
from fedpeel.training.tasks.supervised import Supervised

__all__ = ["TASKS", "Objective", "Supervised", "Task"]

TASKS: Catalogue[Task] = Catalogue(
    "task",
    Task,
    {
        "supervised": Supervised,
        "regression": Regression,
        "multilabel": Multilabel,
        "segmentation": Segmentation,
        "simclr": SimCLR,
        "barlow-twins": BarlowTwins,
    },
)
