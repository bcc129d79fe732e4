"""A vector for each text."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedpeel.language.memory import remembered
from fedpeel.models.hub import opened
from fedpeel.randomness import stream
from fedpeel.trees import pack, unpack

RANDOM = "random"
"""In place of an encoder: vectors that know nothing of what the words mean."""
_BATCH, _TOKENS, _RANDOM_SIZE = 64, 77, 512
_CURE = "sentence-transformers/all-MiniLM-L6-v2 is a small one."


def embed(encoder: str, texts: Sequence[str]) -> Tensor:
    """CLIP's own text embedding, and for any other model the mean over its tokens."""
    if encoder == RANDOM:
        draws = [stream("text", text).standard_normal(_RANDOM_SIZE) for text in texts]
        return torch.stack([torch.from_numpy(draw).float() for draw in draws])

    def encoded(name: str, **where: Any) -> bytes:
        return pack({"vectors": _encoded(name, list(texts), **where)})

    data = remembered(encoder, texts, lambda: opened(encoded, encoder, "strategy.encoder", _CURE))
    vectors: Tensor = unpack(data)["vectors"]
    return vectors


@torch.no_grad()
def _encoded(name: str, texts: list[str], **where: Any) -> Tensor:
    from transformers import AutoModel, AutoTokenizer, CLIPTextModelWithProjection, PretrainedConfig

    kind = PretrainedConfig.get_config_dict(name, **where)[0].get("model_type")
    loader: Any = CLIPTextModelWithProjection if kind == "clip_text_model" else AutoModel
    model = loader.from_pretrained(name, trust_remote_code=False, **where).float().eval()
    tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **where)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError("its tokenizer's files are missing")
    tokenizer.pad_token, chunks = tokenizer.pad_token or tokenizer.eos_token, []
    for start in range(0, len(texts), _BATCH):
        tokens = tokenizer(
            texts[start : start + _BATCH],
            padding=True,
            truncation=True,
            max_length=_TOKENS,
            return_tensors="pt",
        )
        chunks.append(_pooled(model, tokens["input_ids"], tokens["attention_mask"]))
    return torch.cat(chunks)


def _pooled(model: Any, ids: Tensor, mask: Tensor) -> Any:
    if hasattr(model, "text_projection"):
        return model.text_projection(model.text_model(ids, attention_mask=mask).pooler_output)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    states = encoder(ids, attention_mask=mask).last_hidden_state
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
