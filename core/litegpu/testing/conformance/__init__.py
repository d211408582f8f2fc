"""The conformance suite: holds a backend to the plugin API, with NumPy as the reference."""

from .pytest_entry import conformance_tests
from .suite import Check, Result, run_conformance

__all__ = ["Check", "Result", "conformance_tests", "run_conformance"]
