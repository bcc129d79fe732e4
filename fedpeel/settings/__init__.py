"""Typed settings, and the ways in which people write them: TOML, key=value and Python."""

from fedpeel.settings.base import Settings
from fedpeel.settings.components import Catalogue, Component, Named, Reference

__all__ = ["Catalogue", "Component", "Named", "Reference", "Settings"]
