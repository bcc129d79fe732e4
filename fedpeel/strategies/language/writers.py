"""Asks a language model what a class looks like. The model is told only the class's name."""

import json
import re
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from fedpeel.errors import InputError
from fedpeel.models.hub import opened
from fedpeel.strategies.language.memory import remembered
from fedpeel.strategies.language.names import in_words

_SERVER_CLIENT = "fedpeel.integrations.llm"
"""The integration that talks to a server. It is imported only when a run gives a `url`."""
_FEWEST_PHRASES = 4
_MOST_PHRASES = 6
_MOST_WORDS = 8
_MOST_TOKENS = 100
_MOST_THINKING_TOKENS = 4000
# A chat template may open the thinking itself, and a limit may cut it off before it is closed.
_THINKING = r"(?s)\A.*</think>|<think>.*"
_QUESTIONS = (
    "List 6 visual attributes of a {}: short phrases of 2 to 4 words, one on each line.",
    "What does a {} look like? Answer with 6 short phrases, separated by commas.",
    "Name the visible parts, colours and shapes of a {}, separated by commas.",
)
_INSTEAD = "Choose another strategy.phrases.writer, or write them yourself: strategy.phrases.file."

Ask = Callable[[str], str]


def write(
    classes: Sequence[str], model: str, url: str | None, timeout: float
) -> dict[str, list[str]]:
    """Return phrases for each class, from the server at `url` or else from a local model.

    Answers are cached, and a local model is loaded only if a class is missing from the cache.
    """
    local = cache(lambda: opened(partial(_local, timeout), model, "strategy.phrases.writer"))

    def ask(question: str) -> str:
        if url:
            return str(import_module(_SERVER_CLIENT).ask(url, model, timeout, question))
        return local()(question)

    def describe(name: str) -> bytes:
        return remembered(model, (url, name, _QUESTIONS, _THINKING), partial(_describe, ask, name))

    return {name: json.loads(describe(in_words(name))) for name in classes}


def phrases_in(reply: str) -> list[str]:
    """Return the short, distinct items of a list: numbered, bulleted, JSON or comma-separated."""
    lines = re.sub(rf"{_THINKING}|```\w*", "", reply).splitlines()
    items = [line for line in lines if line.strip() and not line.rstrip().endswith(":")]
    if len(items) < _FEWEST_PHRASES:
        items = re.split("[,;\n]", "\n".join(items))
    cleaned = (
        re.sub(r"^\W*(\d+[.)]\s|and |or )?\W*|[*\"]|\W*$", "", item).lower() for item in items
    )
    short = (" ".join(item.split()) for item in cleaned if 0 < len(item.split()) <= _MOST_WORDS)
    return list(dict.fromkeys(item for item in short if item.isprintable() and len(item) <= 80))


def _describe(ask: Ask, name: str) -> bytes:
    """Ask questions about a class until there are enough phrases, and return them as JSON."""
    found: list[str] = []
    for question in _QUESTIONS:
        reply = ask(question.format(name))
        found = list(dict.fromkeys(found + phrases_in(reply)))
        if len(found) >= _FEWEST_PHRASES:
            return json.dumps(found[:_MOST_PHRASES]).encode()
    raise InputError(
        f"Three questions got {len(found)} usable phrases for `{name}`, but {_FEWEST_PHRASES} are "
        f"needed. The last reply was {reply[:100]!r}. {_INSTEAD}",
        code="strategy.too-few-phrases",
    )


def _local(timeout: float, name: str, **where: Any) -> Ask:
    """Load a Hugging Face language model, and return a function that asks it a question."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

    where["trust_remote_code"] = False
    translates = AutoConfig.from_pretrained(name, **where).is_encoder_decoder
    loader: Any = AutoModelForSeq2SeqLM if translates else AutoModelForCausalLM
    model = loader.from_pretrained(name, **where).float().eval()
    tokenizer: Any = AutoTokenizer.from_pretrained(name, **where)

    @torch.no_grad()
    def ask(question: str) -> str:
        if chats := bool(tokenizer.chat_template):
            turn = [{"role": "user", "content": question}]
            question = tokenizer.apply_chat_template(
                turn, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        ids = tokenizer(question, add_special_tokens=not chats, return_tensors="pt")["input_ids"]
        started = time.monotonic()
        thinks = "think>" in f"{tokenizer.chat_template}" and "</think>" not in question
        most = _MOST_THINKING_TOKENS if thinks else _MOST_TOKENS
        limits = {"max_new_tokens": most, "max_time": timeout}
        (output,) = model.generate(ids, do_sample=False, repetition_penalty=1.2, **limits)
        if time.monotonic() - started > timeout:
            raise InputError(
                f"{name} gave no answer within {timeout:g} s. Raise strategy.phrases.timeout.",
                code="strategy.writer-too-slow",
            )
        new = output if translates else output[ids.shape[1] :]
        answer: str = tokenizer.decode(new, skip_special_tokens=True)
        if question.rstrip().endswith("<think>"):
            return f"<think>{answer}"
        return answer

    return ask
