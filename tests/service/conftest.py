import gc

import pytest
from service.faulty import faulty_backend

from litegpu.backend.process import finish_deferred


@pytest.fixture
def faults(backend):
    with faulty_backend(backend) as faults:
        yield faults
    for device in faults.devices:
        device.release()


@pytest.fixture(autouse=True)
def nothing_left_over():
    """Counts of device objects must not include what earlier tests dropped."""
    gc.collect()
    finish_deferred()
