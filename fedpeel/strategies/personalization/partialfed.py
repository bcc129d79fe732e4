from typing import Literal

from pydantic import NonNegativeInt
from torch import nn

from fedpeel.analysis.blocks import blocks
from fedpeel.errors import InputError
from fedpeel.strategies.base import Strategy
from fedpeel.text import listed


class PartialFed(Strategy):
    """Keep some stages of the network private to each client (after Sun et al., 2021).

    The stages are fixed, as in appendix O of the layer-peeled paper, whereas PartialFed learns
    which to keep. A ResNet's stages are its stem, its four layers and its head.
    """

    mode: Literal["successive", "skip"] = "successive"
    """`successive` keeps all stages up to `stage` private. `skip` keeps only that stage private."""
    stage: NonNegativeInt = 2
    """The number of the stage, counted from 1 at the input. At 0 no stage is private."""

    uploads = "all but some stages"

    def kept_home(self, module: nn.Module) -> set[str]:
        stages = blocks(module, fewest=4, most=8)
        if self.stage > len(stages):
            raise InputError(
                f"strategy.stage={self.stage}, but the model has only {len(stages)} stages: "
                f"{listed(stages)}.",
                code="strategy.no-such-stage",
            )
        first = max(0, self.stage - 1) if self.mode == "skip" else 0
        return super().kept_home(module).union(*list(stages.values())[first : self.stage])
