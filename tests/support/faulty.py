"""A backend that is a real one, but for the faults that a test asks of it."""

from contextlib import contextmanager

from litegpu.plugin import DeviceError, Recording, register_backend, unregister_backend
from litegpu.testing.limited import LimitedDevice, WrapperPlugin


class FaultyRecording(Recording):
    def __init__(self, device, inner):
        self.device, self.inner = device, inner

    def submit(self, inputs):
        self.device.reach("submit")
        self.inner.submit(inputs)

    def collect(self, outputs):
        self.device.reach("collect")
        self.inner.collect(outputs)

    def release(self):
        self.inner.release()


class FaultyDevice(LimitedDevice):
    def __init__(self, faults, inner, info):
        super().__init__(inner, info)
        self.faults, self.lost, self.released = faults, False, False
        faults.devices.append(self)

    def reach(self, point):
        if self.lost:
            raise DeviceError("the device was lost")
        self.faults.hook(point)

    def allocate(self, size):
        self.reach("allocate")
        buffer = super().allocate(size)
        write = buffer.write
        buffer.write = lambda *arguments: (self.reach("write"), write(*arguments))
        return buffer

    def compile(self, sources):
        self.reach("compile")
        return super().compile(sources)

    def record(self, job):
        self.reach("record")
        return FaultyRecording(self, super().record(job))

    def release(self):
        self.released = True
        super().release()


class Faults:
    """`hook(point)` is called before each operation of each device in `devices`."""

    def __init__(self):
        self.devices = []
        self.hook = lambda point: None

    @contextmanager
    def calling(self, hook):
        self.hook = hook
        try:
            yield
        finally:
            self.hook = lambda point: None

    def raising(self, error, point=None, skip=0):
        """Fails once, at `point` or anywhere, after letting `skip` operations pass."""
        seen = []

        def hook(reached):
            if point in (None, reached):
                seen.append(reached)
                if len(seen) == skip + 1:
                    raise error

        return self.calling(hook)


@contextmanager
def faulty_backend(backend):
    """Registers the backend "faulty"."""
    faults = Faults()
    register_backend(WrapperPlugin(backend, "faulty", {}, lambda inner, info: FaultyDevice(faults, inner, info)))
    try:
        yield faults
    finally:
        unregister_backend("faulty")
