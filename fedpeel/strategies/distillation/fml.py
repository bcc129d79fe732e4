from typing import Annotated

from pydantic import Field
from torch import Tensor

from fedpeel.strategies.distillation.helper_model import HelperModelStrategy
from fedpeel.strategies.parts.penalties import distillation
from fedpeel.strategies.rules import AnyRule, Mean
from fedpeel.training.client import Client, Step
from fedpeel.trees import Tree


class FML(HelperModelStrategy):
    """A client's model and a shared helper teach each other (Shen et al., 2020).

    The model minimises α · CE + (1 − α) · KL(helper ‖ model), and the helper the same with β and
    the roles exchanged. The helpers are averaged with equal weights.
    """

    alpha: Annotated[float, Field(ge=0, le=1)] = 0.5
    beta: Annotated[float, Field(ge=0, le=1)] = 0.5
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
