from typing import Annotated

from pydantic import Field
from torch import Tensor

from fedpeel.strategies.distillation.helper_model import HelperModelStrategy
from fedpeel.strategies.parts.penalties import distillation
from fedpeel.strategies.rules import AnyRule, Mean
from fedpeel.training.client import Client, Step
from fedpeel.trees import Tree


class FML(HelperModelStrategy):
    """Let a client's model and a shared helper model teach each other (Shen et al., 2020).

    The client's model minimises α · CE + (1 − α) · KL(helper ‖ model). The helper minimises β · CE
    + (1 − β) · KL(model ‖ helper). The server averages the helpers with equal weights.
    """

    alpha: Annotated[float, Field(ge=0, le=1)] = 0.5
    """α: the weight of the labels in the client model's loss. Distillation gets the rest."""
    beta: Annotated[float, Field(ge=0, le=1)] = 0.5
    """β: the weight of the labels in the helper's loss. Distillation gets the rest."""
    rule: AnyRule = Mean(weighting="uniform")

    uploads = "a helper model"

    def train(self, client: Client) -> Tree:
        client.fit(["model", "helper"])
        return {"weights": self.weights(client.modules)}

    def loss(self, step: Step) -> Tensor:
        helper = step.client.step(step.batch, "helper")
        return _taught(step, helper, self.alpha) + _taught(helper, step, self.beta)


def _taught(student: Step, teacher: Step, share: float) -> Tensor:
    return share * student.task_loss + (1 - share) * distillation(student.output, teacher.output)
