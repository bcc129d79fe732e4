import json
from collections.abc import Hashable, Iterator
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedpeel.models import Models
from fedpeel.models.parts import head_of
from fedpeel.strategies.language import PhraseSource, Prompted, as_toml
from fedpeel.strategies.language.names import in_words
from fedpeel.strategies.parts import prototypes
from fedpeel.strategies.parts.descent import descend
from fedpeel.strategies.server import Server, Update
from fedpeel.training.client import Profile, Step
from fedpeel.trees import Tree, text_as_tensor, text_of


class FedTSP(prototypes.SharesMeans):
    """Align features with prototypes that a text encoder makes of descriptions (Wu et al., 2026).

    A class's prototype is the mean encoding of "a photo of a {class}: {phrase}" over its phrases,
    with trainable vectors in place of the first tokens. The server trains those vectors to match
    the clients' class means. A client adds λ · CE(cos(features, prototypes) / τ) to its loss.

    These choices are ours: the descriptions are FedAR's phrases, and a trained matrix maps the
    encodings to the features' size if the two differ. The defaults are ours too, except for τ and
    `descriptions`.
    """

    encoder: str = "openai/clip-vit-base-patch32"
    """The text encoder: a Hugging Face name or a folder. `random` gives meaningless vectors."""
    phrases: PhraseSource = PhraseSource()
    descriptions: PositiveInt = 3
    """The largest number of phrases that are used for one class."""
    prompt_length: Annotated[int, Field(ge=1, le=4)] = 4
    """The number of tokens that trainable vectors replace."""
    lambda_: NonNegativeFloat = 1.0
    """λ: the weight of the alignment loss."""
    temperature: PositiveFloat = 0.07
    """τ: the temperature of the cosines between features and prototypes."""
    server_steps: NonNegativeInt = 10
    """The number of steps that the server trains the prompt vectors for in each round."""
    server_lr: NonNegativeFloat = 0.01
    """The learning rate of the prompt vectors."""

    aggregates_sums = True

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        return {"head": head_of(make())} if variant is None else {"model": make()}

    def start(self, server: Server) -> None:
        phrases, origin = self.phrases.of(server.classes)
        server.files["phrases.toml"] = as_toml(phrases, origin)
        texts = [
            [f"a photo of a {in_words(name)}: {each}" for each in own[: self.descriptions]]
            for name, own in phrases.items()
        ]
        server.state["texts"] = text_as_tensor(json.dumps(texts))
        encoder = self._encoder(server)
        prompts = 0.02 * torch.randn(len(texts), self.prompt_length, encoder.width)
        given = encoder(prompts).shape[1]
        wanted = len(server.modules["head"].get_parameter("weight")[0])
        server.state["trained"] = {"prompts": prompts}
        if given != wanted:
            server.state["trained"]["matrix"] = nn.Linear(given, wanted).weight.detach()
        server.state["prototypes"] = _prototypes(encoder, **server.state["trained"])

    def send(self, server: Server, to: Profile) -> Tree:
        return {"prototypes": server.state["prototypes"]}

    def loss(self, step: Step) -> Tensor:
        texts, labels = step.client.received["prototypes"], step.batch.labels
        alignment = prototypes.cosine_loss(step.features, labels, texts, self.temperature)
        return super().loss(step) + self.lambda_ * alignment

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        pooled = prototypes.PooledMeans(server.state["prototypes"], updates)
        seen, encoder = pooled.counts > 0, self._encoder(server)
        images = pooled.or_else(server.state["prototypes"])[seen]
        trained = {name: each.requires_grad_() for name, each in server.state["trained"].items()}
        labels, tau = torch.arange(len(images)), self.temperature
        losses = (
            prototypes.cosine_loss(_prototypes(encoder, **trained)[seen], labels, images, tau)
            for _ in range(self.server_steps)
        )
        descend(torch.optim.SGD(trained.values(), self.server_lr), losses)
        server.state["prototypes"] = _prototypes(encoder, **trained).detach()

    def _encoder(self, server: Server) -> Prompted:
        return Prompted(self.encoder, json.loads(text_of(server.state["texts"])))


def _prototypes(encoder: Prompted, prompts: Tensor, matrix: Tensor | None = None) -> Tensor:
    return encoder(prompts) if matrix is None else encoder(prompts) @ matrix.T
