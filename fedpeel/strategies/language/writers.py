"""Asking a language model what a class looks like. It is told the class's name and nothing else."""

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import cache, partial
from typing import Any

import torch

from fedpeel.errors import InputError
from fedpeel.models.hub import opened
from fedpeel.strategies.language.memory import remembered
from fedpeel.strategies.language.names import in_words

KEY = "FEDPEEL_API_KEY"
_FEWEST, _MOST, _MOST_WORDS = 4, 6, 8
_MOST_TOKENS, _MOST_THINKING_TOKENS, _MOST_BYTES = 100, 4000, 1_000_000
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
    local = cache(lambda: opened(partial(_local, timeout), model, "strategy.phrases.writer"))

    def ask(question: str) -> str:
        return _remote(url, model, timeout, question) if url else local()(question)

    def describe(name: str) -> bytes:
        return remembered(model, (url, name, _QUESTIONS, _THINKING), partial(_describe, ask, name))

    return {name: json.loads(describe(in_words(name))) for name in classes}


def phrases_in(reply: str) -> list[str]:
    """The short, distinct items of a list: numbered, in bullets, in JSON, or between commas."""
    lines = re.sub(rf"{_THINKING}|```\w*", "", reply).splitlines()
    items = [line for line in lines if line.strip() and not line.rstrip().endswith(":")]
    if len(items) < _FEWEST:
        items = re.split("[,;\n]", "\n".join(items))
    cleaned = (
        re.sub(r"^\W*(\d+[.)]\s|and |or )?\W*|[*\"]|\W*$", "", item).lower() for item in items
    )
    short = (" ".join(item.split()) for item in cleaned if 0 < len(item.split()) <= _MOST_WORDS)
    return list(dict.fromkeys(item for item in short if item.isprintable() and len(item) <= 80))


def _describe(ask: Ask, name: str) -> bytes:
    found: list[str] = []
    for question in _QUESTIONS:
        reply = ask(question.format(name))
        found = list(dict.fromkeys(found + phrases_in(reply)))
        if len(found) >= _FEWEST:
            return json.dumps(found[:_MOST]).encode()
    raise InputError(
        f"Three questions got {len(found)} usable phrases for `{name}`, and it takes {_FEWEST}. "
        f"The last reply was {reply[:100]!r}. {_INSTEAD}"
    )


def _local(timeout: float, name: str, **where: Any) -> Ask:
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
            raise InputError(_too_slow(name, timeout))
        new = output if translates else output[ids.shape[1] :]
        opened_thinking = "<think>" * question.rstrip().endswith("<think>")
        return f"{opened_thinking}{tokenizer.decode(new, skip_special_tokens=True)}"

    return ask


def _remote(url: str, model: str, timeout: float, question: str) -> str:
    key = os.environ.get(KEY, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"${KEY} holds characters that no key has. Copy it again.")
    request = {"model": model, "messages": [{"role": "user", "content": question}]}
    waited = 0.0
    while True:
        response, body = _post(url, request, key, timeout)
        if response.status_code != 429:
            break
        pause = _pause(response.headers.get("Retry-After", ""), waited)
        if (waited := waited + pause) > timeout:
            raise InputError(
                f"{url} answered 429 (too many requests), and to wait as it asks would take over "
                f"{timeout:g} s. Check your quota, raise strategy.phrases.timeout, or run again "
                "later: the phrases written so far are kept."
            )
        time.sleep(pause)

    def without_key(text: str) -> str:  # a server may repeat it
        return text.replace(key, "…") if key else text

    text = without_key(body.decode(errors="replace"))
    if response.status_code != 200:
        cure = f"Set ${KEY}." if response.status_code in (401, 403) else "Check url and writer."
        raise InputError(f"{url} answered {response.status_code}: {text[:150]!r}. {cure}")
    try:
        return without_key(json.loads(body)["choices"][0]["message"]["content"].strip())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"{url} did not answer as an OpenAI-compatible server does: {text[:150]!r}. "
            "Check strategy.phrases.url, which usually ends in /v1."
        ) from None


def _post(url: str, request: object, key: str, timeout: float) -> tuple[Any, bytes]:
    import httpx

    address = url.rstrip("/").removesuffix("/chat/completions")
    body, deadline = b"", time.monotonic() + timeout
    try:
        with httpx.stream(
            "POST",
            f"{address}/chat/completions",
            json=request,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=timeout,
        ) as response:
            for chunk in response.iter_bytes():
                body += chunk
                if time.monotonic() > deadline:
                    raise InputError(_too_slow(url, timeout))
                if len(body) > _MOST_BYTES:
                    break
    except httpx.TimeoutException:
        raise InputError(_too_slow(url, timeout)) from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        reason = type(error).__name__
        raise InputError(f"Could not reach {url} ({reason}). Check strategy.phrases.url.") from None
    return response, body


def _pause(retry_after: str, waited: float) -> float:
    """The header gives seconds or a date. Without one, each pause doubles the wait so far."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return max(1.0, float(retry_after))
    try:
        moment = parsedate_to_datetime(retry_after)
    except ValueError:
        return max(1.0, waited)
    return max(1.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())


def _too_slow(who: str, timeout: float) -> str:
    return f"{who} gave no answer within {timeout:g} s. Raise strategy.phrases.timeout."
