"""The type of a setting that holds a site's name."""

import unicodedata
from typing import Annotated

from pydantic import AfterValidator

SiteName = Annotated[str, AfterValidator(lambda name: unicodedata.normalize("NFC", name))]
"""A site's name in Unicode's composed form (NFC).

An accented letter has two encodings that look alike, and a site's key is bound to exactly one name.
"""
