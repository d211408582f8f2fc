"""An OpenGL device in each form that the plugin tells apart."""

import sys
from dataclasses import replace

import pytest
from support.gl_bench import Bench, moderngl, open_device

from litegpu_gl import stand_in
from litegpu_gl.current import find_current


@pytest.fixture(scope="module", params=["desktop", "es", "minimal", "integrated", "stand-in", "stand-in minimal"])
def device(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LITEGPU_GL_API", "desktop" if request.param == "desktop" else "es")
        if "stand-in" in request.param:
            patch.setitem(sys.modules, "moderngl", None)
        device = open_device()
    gl = device.context.gl
    assert gl.es == (request.param != "desktop")
    assert isinstance(device.context.mgl, stand_in.Context if "stand-in" in request.param else moderngl.Context)
    if "minimal" in request.param:
        gl.buffer_storage = gl.multi_bind = gl.timers = False
    if request.param == "integrated":
        device.info = replace(device.info, kind="integrated")
    yield device
    device.release()


@pytest.fixture
def bench(device):
    bench = Bench(device)
    with bench.stack:
        yield bench
    assert device.context.call(bench.gl.take_errors) == []


@pytest.fixture
def caller():
    """The caller's own context, current on this thread."""
    open_device().release()
    context = moderngl.create_context(standalone=True, backend="egl", require=430)
    yield context
    if current := find_current():
        current.leave()
    context.release()


@pytest.fixture
def guest(caller):
    bench = Bench(open_device(caller))
    with bench.stack:
        yield bench
    bench.device.release()
