"""Text encoders, which give a vector for each text."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fedpeel.models.hub import opened
from fedpeel.randomness import seeded, stream
from fedpeel.strategies.language.memory import remembered, version_of
from fedpeel.trees import pack, unpack

RANDOM = "random"
"""The name of a stand-in encoder, whose vectors are unrelated to what the words mean."""
_BATCH = 64
_TOKENS = 77
_RANDOM_SIZE = 512
_CURE = "sentence-transformers/all-MiniLM-L6-v2 is a small one."


def embed(encoder: str, texts: Sequence[str]) -> Tensor:
    """Return a vector for each text, from the named `Encoder`."""
    if encoder == RANDOM:
        draws = [stream("text", text).standard_normal(_RANDOM_SIZE) for text in texts]
        return torch.stack([torch.from_numpy(draw).float() for draw in draws])

    distinct = sorted(set(texts))  # so that the same texts in another order are found in the cache

    def encoded() -> bytes:
        model, starts = Encoder(encoder), range(0, len(distinct), _BATCH)
        return pack({"vectors": torch.cat([model(distinct[at : at + _BATCH]) for at in starts])})

    data = remembered(encoder, {"embed": distinct}, encoded)
    vectors = dict(zip(distinct, unpack(data)["vectors"], strict=True))
    return torch.stack([vectors[text] for text in texts])


class Encoder:
    """A frozen Hugging Face model and its tokenizer.

    An image-text model, such as CLIP or SigLIP, gives the embedding that it matches with images.
    Any other model gives its mean over a text's tokens.
    """

    def __init__(self, name: str) -> None:
        self._model, self._tokenizer = opened(_loaded, name, "strategy.encoder", _CURE)
        inner = getattr(self._model, "text_model", self._model)
        self._text = inner.get_encoder() if self._model.config.is_encoder_decoder else inner
        self.embeddings: Any = next(
            each for each in self._text.modules() if isinstance(each, torch.nn.Embedding)
        )
        """The layer that holds the embedding of each token."""

    def __call__(self, texts: Sequence[str]) -> Tensor:
        tokens = self._tokens(texts)
        if hasattr(self._model, "get_text_features"):
            found = self._model.get_text_features(**tokens)  # a tensor before transformers 5
            return torch.as_tensor(getattr(found, "pooler_output", found))
        if hasattr(self._model, "text_projection"):
            return torch.as_tensor(self._model(**tokens).text_embeds)
        states, mask = self._text(**tokens).last_hidden_state, tokens["attention_mask"]
        return torch.sum(states * mask[..., None], 1) / mask.sum(1, keepdim=True)

    def start_of(self, text: str) -> int:
        """Return the position of a text's first word: 1 after a start token, and otherwise 0."""
        return int(self._tokenizer(text)["input_ids"][0] in self._tokenizer.all_special_ids)

    def _tokens(self, texts: Sequence[str]) -> dict[str, Tensor]:
        tokenize = partial(self._tokenizer, list(texts), truncation=True, return_tensors="pt")
        if self._model.config.model_type.startswith("siglip"):
            # It reads the last position, and was trained on padded texts without a mask.
            length = self._text.config.max_position_embeddings
            return {"input_ids": tokenize(padding="max_length", max_length=length)["input_ids"]}
        tokens = tokenize(padding=True, max_length=_TOKENS)
        return {name: tokens[name] for name in ("input_ids", "attention_mask")}


def kept_encoder(name: str) -> Encoder:
    """Return an encoder that stays in memory, for a method that needs it in every round.

    Only the most recently used encoder is kept.
    """
    return _kept(name, ascii(version_of(name)))


@lru_cache(maxsize=1)
def _kept(name: str, version: str) -> Encoder:
    # Loading draws random numbers. Later draws must not depend on whether the encoder was cached.
    with seeded("encoder"):
        return Encoder(name)


def _loaded(name: str, **where: Any) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer, CLIPTextModelWithProjection, PretrainedConfig

    kind = PretrainedConfig.get_config_dict(name, **where)[0].get("model_type")
    loader: Any = CLIPTextModelWithProjection if kind == "clip_text_model" else AutoModel
    model = loader.from_pretrained(name, trust_remote_code=False, **where).float().eval()
    tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **where)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError("its tokenizer's files are missing")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.requires_grad_(False), tokenizer
