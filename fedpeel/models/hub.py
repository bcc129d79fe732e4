"""Opening a Hugging Face model, by name or from a folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fedpeel.errors import InputError, describe

HUB = "hf://"
T = TypeVar("T")


def opened(load: Callable[..., T], name: str, key: str, cure: str = "") -> T:
    """Return `load(name, local_files_only=...)`, and ask the hub only if the files are not on disk.

    If that fails, the error names the setting `key` and ends with `cure`.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # it would call a web service
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for on_disk in (True,) if Path(name).is_absolute() else (True, False):
        try:
            return load(name, local_files_only=on_disk)
        except InputError:
            raise
        except Exception as error:
            reason = describe(error)[:200]
    raise InputError(
        f"Could not load `{name}` ({reason}). Set {key} to a Hugging Face name that this machine "
        f"can download, or to a folder that holds the model. {cure}".strip(),
        code="model.load-failed",
    )
