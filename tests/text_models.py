"""Hugging Face text models that are small enough for tests."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["[PAD]", "[UNK]", "[CLS]", "good", "bad", *"abcdefgh"]
SIZES = {"vocab_size": len(WORDS), "initializer_range": 0.2}
CONFIGS = {
    "distilbert": transformers.DistilBertConfig(
        dim=16, hidden_dim=16, n_layers=2, n_heads=2, **SIZES
    ),
    "gpt2": transformers.GPT2Config(
        n_embd=16, n_layer=1, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0, **SIZES
    ),
}


def save_text_model(kind, folder):
    """Save a tiny model with its tokenizer, and return both as transformers has them."""
    plain = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    plain.pre_tokenizer = pre_tokenizers.Whitespace()
    plain.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="[PAD]")
    torch.manual_seed(0)
    for part in (base := transformers.AutoModel.from_config(CONFIGS[kind]), tokenizer):
        part.save_pretrained(folder)
    return base, tokenizer
