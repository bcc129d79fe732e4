"""Tiny text models, made on the spot."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    CLIPConfig,
    CLIPModel,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    SiglipConfig,
    SiglipModel,
)

from fedpeel.randomness import seeded

WORDS = [
    "<pad>",
    "<unk>",
    "a",
    "<end>",
    *"0123456789",
    *["photo", "of", ",", "red", "round", "tall", "furry", "stroke", "loop", "</think>"],
]
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def save_tokenizer(folder, ends, template=None):
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    if ends:
        core.post_processor = processors.TemplateProcessing(
            "$A <end>", special_tokens=[("<end>", 3)]
        )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
    tokenizer.add_tokens("</think>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_clip(folder):
    text = SIZES | {
        "vocab_size": len(WORDS),
        "eos_token_id": 3,
        "bos_token_id": 0,
        "pad_token_id": 0,
    }
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    with seeded("clip"):
        model = CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=12))
    model.save_pretrained(folder)
    return model.eval(), save_tokenizer(folder, ends=True)


def save_siglip(folder):
    text = SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 12}
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    with seeded("siglip"):
        model = SiglipModel(SiglipConfig(text_config=text, vision_config=vision))
    model.save_pretrained(folder)
    return model.eval(), save_tokenizer(folder, ends=True)


def save_writer(folder, questions, answer, template=None):
    """A language model that has learnt one answer by heart."""
    tokenizer = save_tokenizer(folder, ends=False, template=template)
    with seeded("writer"):
        config = GPT2Config(
            vocab_size=len(WORDS), n_embd=32, n_layer=1, n_head=2, eos_token_id=3, bos_token_id=3
        )
        model = GPT2LMHeadModel(config).eval()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for question in questions * (100 // len(questions)):
        ids = tokenizer(f"{question} {answer} <end>", return_tensors="pt")["input_ids"]
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
