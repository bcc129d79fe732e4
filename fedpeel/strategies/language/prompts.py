"""Encodes texts whose first tokens are replaced by trainable vectors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedpeel.strategies.language.encoders import RANDOM, embed, kept_encoder


class Prompted:
    """An encoder of groups of texts, whose output is differentiable in each group's prompt."""

    def __init__(self, encoder: str, groups: Sequence[Sequence[str]]) -> None:
        self._texts = [text for group in groups for text in group]
        self._sizes = [len(group) for group in groups]
        self._encoder = None if encoder == RANDOM else kept_encoder(encoder)
        table = self._encoder.embeddings.weight if self._encoder else embed(RANDOM, [""])
        self.width: int = table.shape[1]
        """The size of each vector in a prompt."""

    def __call__(self, prompts: Tensor) -> Tensor:
        """Return the mean encoding of each group's texts.

        `prompts` is groups × tokens × width. They replace the tokens of a text's first words.
        """
        each = prompts.repeat_interleave(torch.tensor(self._sizes), 0)
        start = self._encoder.start_of(self._texts[0]) if self._encoder else 0

        def substitute(table: Any, ids: Any, tokens: Tensor) -> Tensor:
            return torch.cat([tokens[:, :start], each, tokens[:, start + each.shape[1] :]], 1)

        if self._encoder is None:
            vectors = embed(RANDOM, self._texts) + each.sum(1)
        else:
            with self._encoder.embeddings.register_forward_hook(substitute):
                vectors = self._encoder(self._texts)
        return torch.stack([group.mean(0) for group in vectors.split(self._sizes)])
