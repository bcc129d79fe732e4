"""Text files as editors on any system save them."""

import codecs
from pathlib import Path

from fedpeel.errors import InputError
from fedpeel.text import quantity


def read_text(path: Path, max_bytes: int) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, with or without a byte-order mark and any line end."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise InputError(
            f"{path} is larger than the limit of {quantity(max_bytes, 'B')}. Is it the right file?"
        )
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{path} is not a text file. Save it as UTF-8.")
