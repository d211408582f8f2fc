"""Ctrl-C, as a real signal at random times, reaches the caller and leaves every model usable."""

import pytest
from support.child import script

PRELUDE = """
    import gc, random, signal, sys, threading, time

    sent, swallowed = [], []
    sys.unraisablehook = swallowed.append
    # Python drops an interrupt that lands in any library's finalizer.
    gc.disable()

    def interrupt(number, frame):
        sent.append(number)
        raise KeyboardInterrupt

    def interrupted(action, times):
        start = time.perf_counter()
        action()
        span, chance = time.perf_counter() - start, random.Random(0)
        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(times):
            count = len(sent)
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, span))
                while len(sent) == count:
                    action()
            except KeyboardInterrupt:
                pass

    def elsewhere(action):
        results = []
        thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
        thread.start()
        thread.join(60)
        return results
"""


def test_interrupted_maps_leave_no_lock_held(backend):
    source = """
    model, bystanders = litegpu.load(dense()), [litegpu.load(dense()) for _ in range(20)]
    x = sample()
    interrupted(lambda: list(model.map([x, x, x])), 200)
    print(elsewhere(lambda: all(is_right(each(x), x) for each in [model, *bystanders])))
    print(all(is_right(results, x) for results in model.map([x, x, x])), len(swallowed))
    print(elsewhere(model.close), model._engine.closed)
    """
    assert script(PRELUDE + source, backend) == ["[True]", "True 0", "[None] True"]


@pytest.mark.parametrize("backend", ["vk"], indirect=True)
def test_freeing_vulkan_structs_swallows_no_interrupt(backend):
    source = """
    from litegpu_vk.api import new
    interrupted(lambda: [new("SubmitInfo") for _ in range(20)], 400)
    print(len(swallowed))
    """
    assert script(PRELUDE + source, backend) == ["0"]


@pytest.mark.parametrize("backend", ["gl"], indirect=True)
def test_interrupts_leave_the_lock_of_a_callers_context_free(backend):
    source = """
    import moderngl
    from litegpu_gl.guest import GuestContext
    guest = GuestContext(moderngl.create_context(standalone=True, backend="egl", require=430))
    guest.patience = 5
    interrupted(lambda: [(guest.call(int), guest.dispose(int)) for _ in range(5)], 3000)
    print(guest.call(int, "7"), elsewhere(lambda: guest._lock.acquire(timeout=5)))
    """
    assert script(PRELUDE + source, backend) == ["7 [True]"]


def test_interrupted_maps_leave_no_device_object(backend):
    source = """
    model, x = litegpu.load(dense()), sample()
    context = model._engine.context
    list(model.map([x, x, x]))
    before = len(context.alive)
    interrupted(lambda: list(model.map([x, x, x])), 600)
    litegpu.backend.process.finish_deferred()
    print(len(context.alive) - before, len(model._runner.pinned))
    model.close()
    print(len(context.alive))
    """
    assert script(PRELUDE + source, backend) == ["0 0", "0"]
