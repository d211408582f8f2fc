import os

import pytest

import litegpu
from litegpu import llm


@pytest.fixture
def load():
    """Loads on one backend, unless another is named, and closes afterwards."""
    allowed = os.environ.get("LITEGPU_TEST_BACKENDS", "gl,cl,vk").split(",")
    found = [device.backend for device in litegpu.devices() if device.backend in allowed]
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no device")
    models = []

    def call(source, **options):
        models.append(llm.load(source, **{"backend": found[0], "cpu_fallback": False} | options))
        return models[-1]

    yield call
    for model in models:
        model.close()
