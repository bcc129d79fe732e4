"""Chooses how many tokens of each text a Hugging Face model reads, where no setting says."""

from collections.abc import Mapping, Sequence

from fedpeel.data.preparation import Preparation
from fedpeel.data.settings import MAX_WORDS
from fedpeel.data.source import Listing
from fedpeel.data.tables.records import texts_of, token_ids
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError
from fedpeel.text import counted

_SPECIAL_TOKENS = 8


def with_enough_tokens(
    listing: Listing, layout: Preparation, texts: Mapping[Table, Sequence[str]], limit: int | None
) -> Preparation:
    """Return the layout with room for the longest text, as far as the model's `limit` allows.

    A site has no `limit`, and cannot choose by itself, since all sites need the same number.
    """
    usual = min(layout.shape[0], limit or MAX_WORDS)
    lengths = [
        len(token_ids(text, layout, MAX_WORDS))
        for table, columns in texts.items()
        for chunk in table.chunks(columns)
        for text in texts_of(table, chunk, columns)
        if len(" ".join(text).encode(errors="replace")) + _SPECIAL_TOKENS > usual
    ]
    needed = max([usual, *lengths])
    if limit is None and needed > usual:
        message = (
            f"The longest text has {needed:,} tokens, and only {usual} would be read. Give the run "
            "data.tokens, up to what its model can read."
        )
        listing.doubts.append(InputError(message, code="data.ambiguous"))
    tokens = min(needed, limit or usual)
    if limit and (cut := sum(length > tokens for length in lengths)):
        listing.notes.append(
            f"Cut to the model's limit of {limit:,} tokens: {counted(cut, 'text')}."
        )
    return layout.model_copy(update={"words": tokens, "shape": (tokens,)})
