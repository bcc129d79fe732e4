"""The name of a site, wherever someone types it."""

import unicodedata
from typing import Annotated

from pydantic import AfterValidator

SiteName = Annotated[str, AfterValidator(lambda name: unicodedata.normalize("NFC", name))]
"""An accented letter has two encodings that look alike, and a key is bound to one name."""
