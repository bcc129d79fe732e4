"""The `evaluate` settings."""

from pydantic import PositiveInt

from fedpeel.config import Settings


class EvaluateSettings(Settings):
    every: PositiveInt = 1
    """Rounds between evaluations. The last round and every analysed one are evaluated too."""
    all_clients: bool | None = None
    """Also score the clients that did not train. The last round does, as do runs that validate."""
