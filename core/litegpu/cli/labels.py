"""Released programs import this name from here."""

from ..vision.label_lists import read_labels

__all__ = ["read_labels"]
