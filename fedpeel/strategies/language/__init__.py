"""Describes classes in words, and turns words into vectors. This code runs on the server."""

from fedpeel.strategies.language.encoders import RANDOM, embed
from fedpeel.strategies.language.phrases import PhraseSource, as_toml
from fedpeel.strategies.language.prompts import Prompted
from fedpeel.strategies.language.space import semantic_space

__all__ = ["RANDOM", "PhraseSource", "Prompted", "as_toml", "embed", "semantic_space"]
