"""All the CI that a backend needs: one test for each check of litegpu's conformance suite."""

from litegpu.testing.conformance import conformance_tests

test_conformance = conformance_tests("wgpu")
