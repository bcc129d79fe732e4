"""Asks a language model behind an OpenAI-compatible server, through the `openai` client."""

import os

from fedpeel.errors import InputError

KEY = "FEDPEEL_API_KEY"
"""The environment variable that holds the server's key."""
_RETRIES = 3


def ask(url: str, model: str, timeout: float, question: str) -> str:
    """Return the model's answer to one question.

    Only `url` is contacted, so a redirect is an error. The client asks a busy or silent server
    again, and waits as long as `Retry-After` says. The key appears in no answer and no message.
    """
    try:
        import openai
    except ImportError:
        raise InputError(
            "strategy.phrases.url needs the `openai` package. Install fedpeel with its `llm` "
            "extra, or run `pip install openai`.",
            code="strategy.missing-package",
        ) from None

    key = _key()
    # The client would otherwise send the user's OpenAI account to whichever server is at `url`.
    headers: dict[str, str | openai.Omit] = {
        "Authorization": f"Bearer {key}" if key else openai.Omit(),
        "OpenAI-Organization": openai.Omit(),
        "OpenAI-Project": openai.Omit(),
    }
    try:
        with openai.OpenAI(
            base_url=url.rstrip("/").removesuffix("/chat/completions"),
            api_key="unused",
            timeout=timeout,
            max_retries=_RETRIES,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        ) as client:
            response = client.chat.completions.with_raw_response.create(
                model=model, messages=[{"role": "user", "content": question}], extra_headers=headers
            )
    except openai.APITimeoutError:
        raise InputError(
            f"{url} gave no answer within {timeout:g} s. Raise strategy.phrases.timeout.",
            code="strategy.writer-too-slow",
        ) from None
    except openai.APIConnectionError as error:
        raise InputError(
            f"Could not reach {url} ({type(error.__cause__).__name__}). "
            "Check strategy.phrases.url.",
            code="strategy.writer-unreachable",
        ) from None
    except openai.APIStatusError as error:
        raise _status_error(url, error.status_code, _redacted(error.response.text, key)) from None

    try:
        answer: str = response.parse().choices[0].message.content.strip()  # type: ignore[union-attr]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"{url} did not answer as an OpenAI-compatible server does: "
            f"{_redacted(response.text, key)[:150]!r}. "
            "Check strategy.phrases.url, which usually ends in /v1.",
            code="strategy.writer-bad-response",
        ) from None
    return _redacted(answer, key)


def _key() -> str:
    key = os.environ.get(KEY, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(
            f"${KEY} holds characters that cannot be part of a key. Copy the key again.",
            code="strategy.writer-key",
        )
    return key


def _redacted(text: str, key: str) -> str:
    """Return `text` without the key, which a server may echo."""
    return text.replace(key, "…") if key else text


def _status_error(url: str, status: int, text: str) -> InputError:
    cause = f"{url} answered {status}: {text[:150]!r}."
    if status in (401, 403):
        return InputError(f"{cause} Set ${KEY} to a valid key.", code="strategy.writer-key")
    if status == 429:
        return InputError(
            f"{cause} The server has had too many requests. Check your quota, or run again later: "
            "the phrases written so far are kept.",
            code="strategy.writer-busy",
        )
    return InputError(
        f"{cause} Check strategy.phrases.url and strategy.phrases.writer.",
        code="strategy.writer-bad-response",
    )
