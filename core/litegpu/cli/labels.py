"""Released programs import this name from here."""

from ..vision.labels import read_labels

__all__ = ["read_labels"]
