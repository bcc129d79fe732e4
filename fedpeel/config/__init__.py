"""Typed settings, and the ways in which people write them: TOML, key=value and Python."""

from fedpeel.config.base import Settings
from fedpeel.config.components import Catalogue, Component, Named, Reference

__all__ = ["Catalogue", "Component", "Named", "Reference", "Settings"]
