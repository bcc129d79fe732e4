"""An operator's signature of a submission: its files, and the settings that decide what leaves."""

import hashlib
import io
import secrets
import zipfile
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from fedpeel.config import Settings, sources
from fedpeel.config.sources import Flat
from fedpeel.data import DataSettings
from fedpeel.deployment.identity import Identity, has_signed
from fedpeel.deployment.roster import Roster
from fedpeel.errors import RefusedError
from fedpeel.experiment.evaluation import EvaluateSettings
from fedpeel.text import listed
from fedpeel.training.noise import PrivacySettings

SIGNATURE = "submission.json"
"""The file of an app's bundle that holds the signature."""
_COLUMN_KEYS = (
    *("schema", "drop", "columns"),
    *("label", "domain", "split", "image", "text", "features", "categorical"),
)
_ROW_KEYS = ("folders", "subset", "hidden", "group", "leaks")
KEYS = (
    *(f"data.{key}" for key in (*_COLUMN_KEYS, *_ROW_KEYS)),
    *("dp.epsilon", "dp.delta", "dp.level", "secure-aggregation", "evaluate.by"),
)
"""The settings that a signature covers."""


class _Terms(Settings):
    data: DataSettings = DataSettings()
    dp: PrivacySettings = PrivacySettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    secure_aggregation: bool = False


class Signature(BaseModel):
    nonce: str
    """A site accepts it for one run only."""
    terms: dict[str, Any]
    signature: str


def terms_of(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a signature covers, in one form however they were written."""
    parts = {
        key: table[key] for key in ("data", "dp", "evaluate", "secure-aggregation") if key in table
    }
    found = sources.flatten(_Terms.from_table(parts).as_table())
    return {key: found.get(key) for key in KEYS}


def signed(bundle: bytes, flat: Flat, operator: Identity) -> bytes:
    """Return the bundle with a signature of its files and of these settings."""
    content, nonce = io.BytesIO(bundle), secrets.token_hex(16)
    terms = terms_of(sources.nest({key: flat[key] for key in KEYS if key in flat}))
    with zipfile.ZipFile(content, "a") as archive:
        files = {at: hashlib.sha256(archive.read(at)).hexdigest() for at in archive.namelist()}
        signature = operator.sign("submission", nonce, terms, files)
        whole = Signature(nonce=nonce, terms=terms, signature=signature)
        archive.writestr(SIGNATURE, whole.model_dump_json())
    return content.getvalue()


def verified(text: bytes, digests: Mapping[str, str], roster: Roster) -> tuple[str, Signature]:
    """Return the operator who has signed a bundle with these files, and the signature."""
    try:
        found = Signature.model_validate_json(text)
    except ValidationError:
        raise RefusedError(
            "The submission is not signed. Start it with `fedpeel submit`.", code="site.unsigned"
        ) from None
    files = {name: digest for name, digest in digests.items() if name != SIGNATURE}
    for name, public in roster.operators.items():
        if has_signed(public, found.signature, "submission", found.nonce, found.terms, files):
            return name, found
    raise RefusedError(
        "No operator in the site's roster has signed this submission. Send the site the current "
        "roster, for it to pin.",
        code="site.unsigned",
    )


def require_terms(signature: Signature, table: Mapping[str, Any]) -> None:
    """Refuse settings that differ from those that the operator has signed."""
    found = terms_of(table)
    if found["dp.delta"] < signature.terms["dp.delta"]:  # a run lowers it for many samples
        found["dp.delta"] = signature.terms["dp.delta"]
    if changed := [key for key in KEYS if signature.terms.get(key) != found[key]]:
        raise RefusedError(
            f"The server asks for another {listed(changed)} than the operator has signed.",
            code="site.not-as-signed",
        )
