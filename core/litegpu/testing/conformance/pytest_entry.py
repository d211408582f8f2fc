"""The suite as pytest tests."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from .suite import check_names, run_conformance


def conformance_tests(backend: str, *, select: str | Iterable[str] | None = None) -> Callable[[str], None]:
    """A test for each check: `test_conformance = conformance_tests("mine")` in a test module.

    What is unsupported is skipped. A backend without a device fails, so that CI cannot pass for want of a driver.
    """
    import pytest

    @pytest.mark.parametrize("name", check_names(select))
    def test_conformance(name: str) -> None:
        (check,) = run_conformance(backend, select=name).checks
        if check.status == "unsupported":
            pytest.skip(check.detail)
        if check.status == "failed":
            pytest.fail(check.detail, pytrace=False)

    return test_conformance
