"""Attention that streams over the keys, and never holds more than a tile of the scores."""

from . import spans, splitting  # noqa: F401
