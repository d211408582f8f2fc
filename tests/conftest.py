import gc
import os
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest import mock
from zlib import crc32

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
BACKENDS = os.environ.get("LITEGPU_TEST_BACKENDS", "gl,cl,vk").split(",")

# Tests never touch the user's kernel cache.
os.environ.setdefault("LITEGPU_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"litegpu-tests-{os.getuid()}"))


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="also run the long sweeps")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore::litegpu.errors.FallbackWarning")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sweep"):
        left_out = {item for item in items if item.get_closest_marker("sweep")}
        left_out |= set(out_of_turn(item for item in items if item not in left_out))
        config.hook.pytest_deselected(items=[item for item in items if item in left_out])
        items[:] = [item for item in items if item not in left_out]


def out_of_turn(items):
    """Compiling takes most of the time, so the backends share out the cases of a test marked `in_turn`."""
    seen = Counter()
    for item in (item for item in items if item.get_closest_marker("in_turn")):
        backend = item.callspec.params["backend"]
        seen[item.function, backend] += 1
        if backend != BACKENDS[(crc32(item.originalname.encode()) + seen[item.function, backend]) % len(BACKENDS)]:
            yield item


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each backend's name in turn. One without a device is skipped, but fails in CI."""
    import litegpu

    if not any(device.backend == request.param for device in litegpu.devices()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {request.param} device")
    return request.param


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party models and photos beside the checkout."""
    folder = Path(os.environ.get("LITEGPU_TEST_SHARED", SHARED))
    if not folder.is_dir():
        pytest.skip("no shared models beside the checkout")
    return folder


@pytest.fixture(params=["vk", "cl"])
def matrix_device(request):
    """A device with matrix units. Among software drivers, only a recent lavapipe has them."""
    import litegpu

    for device in litegpu.devices():
        if device.backend == request.param and device.info.matrix_shape:
            return device.id
    required = request.param == "vk" and os.environ.get("LITEGPU_TEST_MATRIX")
    (pytest.fail if required else pytest.skip)(f"no {request.param} device has matrix units")


@pytest.fixture(scope="module", params=["vk", "cl"])
def lanes_backend(request):
    """One that has `lanes_mad`, if only by emulation."""
    from support.lanes import emulated_lanes, has_lanes

    if has_lanes(request.param):
        yield request.param
    elif request.param == "vk" and "vk" in BACKENDS:
        with emulated_lanes() as name:
            yield name
    else:
        pytest.skip("the lanes are emulated for Vulkan alone")


@pytest.fixture
def faults(backend):
    from support.faulty import faulty_backend

    with faulty_backend(backend) as faults:
        yield faults
    for device in faults.devices:
        device.release()


class NeverTheSame:
    def __format__(self, spec):
        return os.urandom(8).hex()


@pytest.fixture(autouse=True)
def fresh_plans(request):
    """Tests patch the compiler, so only one marked `cached_plans` finds plans in the cache."""
    marked = request.node.get_closest_marker("cached_plans")
    with nullcontext() if marked else mock.patch("litegpu.runtime.plan_cache.CORE_DIGEST", NeverTheSame()):
        yield


@pytest.fixture
def nothing_left_over():
    """Counts of device objects must not include what earlier tests dropped."""
    from litegpu.backend.process import finish_deferred

    gc.collect()
    finish_deferred()
