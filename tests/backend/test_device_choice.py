"""Discovery and device choice, on machines that are made up."""

import sys
import warnings
from functools import cache, partial
from importlib.metadata import EntryPoint
from itertools import permutations
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import litegpu
from litegpu import DeviceError, FallbackWarning, InputError, Options
from litegpu.backend import discovery
from litegpu.backend.choice import Needs, explain, why_missing
from litegpu.cli.commands.devices import devices as devices_command
from litegpu.litert.adoption.announcing import announce
from litegpu.plugin import Adapter, Backend, GpuInfo, hookimpl, register_backend, skip_device, unregister_backend
from litegpu.runtime.engine import memory_needed, start_device
from litegpu.runtime.report import Report
from litegpu.testing import GraphBuilder

GB = 1 << 30


def gpu(name, kind="discrete", **fields):
    return GpuInfo(name=name, kind=kind, driver_version="1", **fields)


SOFTWARE = gpu("llvmpipe", "software", replays_recording=True, subgroup_size=8, memory_bytes=64 * GB)
INTEGRATED = gpu("Iris", "integrated", replays_recording=True, subgroup_size=16, memory_bytes=16 * GB)


class Fake:
    """A device whose name starts with "broken" does not start."""

    def __init__(self, name, *infos):
        self.name, self.infos, self.opened = name, infos, []

    @hookimpl
    def litegpu_backend(self):
        return Backend(self.name, 1, f"install a driver for {self.name}")

    @hookimpl
    def litegpu_adapters(self):
        return [Adapter(info, partial(self.open, info)) for info in self.infos]

    def open(self, info):
        self.opened.append(info.name)
        if info.name.startswith("broken"):
            raise OSError("the firmware is missing")
        return SimpleNamespace(info=info, release=lambda: None)


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    """A machine without plugins. The list takes its entry points, until the first look at them."""
    points = []
    monkeypatch.setattr(discovery, "metadata", SimpleNamespace(entry_points=lambda group: points))
    monkeypatch.setattr(discovery, "_registered", {})
    for function in ("_entry_points", "_load"):
        monkeypatch.setattr(discovery, function, cache(getattr(discovery, function).__wrapped__))
    for variable in ("LITEGPU_BACKEND", "LITEGPU_DEVICE", "LITEGPU_DISABLE"):
        monkeypatch.delenv(variable, raising=False)
    return points


@pytest.fixture
def install(installed, monkeypatch, tmp_path):
    """Installs a plugin under an entry point: an object, or a module's source."""
    monkeypatch.syspath_prepend(tmp_path)
    holder = ModuleType("made_up_plugins")
    monkeypatch.setitem(sys.modules, holder.__name__, holder)

    def add(key, plugin):
        name = f"made_up_{len(installed)}"
        if isinstance(plugin, str):
            (tmp_path / f"{name}.py").write_text(f"from litegpu.plugin import *\n{plugin}")
        else:
            setattr(holder, name, plugin)
        installed.append(EntryPoint(key, name if isinstance(plugin, str) else f"{holder.__name__}:{name}", "litegpu"))

    yield add
    for point in installed:
        sys.modules.pop(point.value, None)


def machine(**backends):
    fakes = {name: Fake(name, *infos) for name, infos in backends.items()}
    for fake in fakes.values():
        register_backend(fake)
    return fakes


def ids():
    return [device.id for device in litegpu.devices()]


def chosen(needs=None, **fields):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return start_device(Options(**fields), needs).entry.id


def test_hybrid_laptop_takes_the_discrete_card_through_any_api():
    machine(vk=[INTEGRATED, SOFTWARE], gl=[gpu("Iris", "integrated"), gpu("GeForce")])
    assert ids() == ["gl:1", "vk:0", "gl:0", "vk:1"]
    assert chosen() == "gl:1"
    assert chosen(backend="vk") == "vk:0"


def test_the_order_of_discovery_never_counts():
    cards = [gpu("large", memory_bytes=24 * GB), gpu("small", memory_bytes=4 * GB), INTEGRATED, SOFTWARE]
    for order in permutations(cards):
        machine(vk=order)
        assert [device.info for device in litegpu.devices()] == cards


@pytest.mark.parametrize("names", list(permutations("abc")))
def test_one_card_through_three_apis_goes_by_what_each_can_do(names):
    card = partial(gpu, "card", uuid="ab" * 16)
    views = [
        card(replays_recording=True, matrix_shape=(16, 16, 16), subgroup_size=32, memory_bytes=8 * GB),
        card(matrix_shape=(16, 8, 16), subgroup_size=32, memory_bytes=8 * GB),
        card(subgroup_size=32),
    ]
    fakes = machine(**{name: [view] for name, view in zip(names, views, strict=True)})
    assert ids() == [f"{name}:0" for name in names]
    assert chosen() == f"{names[0]}:0"
    assert [fakes[name].opened for name in names] == [["card"], [], []]
    assert [explain(device) for device in litegpu.devices()] == [
        "discrete GPU, replays a recording in one call, matrix units, subgroups, 8192 MiB",
        "discrete GPU, matrix units, subgroups, 8192 MiB",
        "discrete GPU, subgroups",
    ]


def test_a_software_driver_is_the_last_resort_and_warns_once():
    machine(vk=[SOFTWARE, gpu("broken card")])
    with pytest.warns(FallbackWarning, match="software driver llvmpipe") as caught:
        assert start_device(Options()).entry.id == "vk:0"
    assert len(caught) == 1


def test_a_gpu_that_is_left_out_is_never_left_out_in_silence(capsys):
    class Skipping(Fake):
        @hookimpl
        def litegpu_adapters(self):
            skip_device("the card is busy")
            return super().litegpu_adapters()

    register_backend(Skipping("cl", SOFTWARE))
    machine(vk=[gpu("broken card")])
    with pytest.warns(FallbackWarning, match="cl: the card is busy; vk:0: it failed to start"):
        device = start_device(Options()).entry
    with pytest.raises(litegpu.DeviceError, match=r"no device 'cl:1'.*the card is busy"):
        start_device(Options(device="cl:1"))
    devices_command()
    announce("busy.tflite", Report(device), "", "")
    assert all("the card is busy" in stream for stream in capsys.readouterr())


def test_too_little_memory_even_through_an_api_that_does_not_tell():
    machine(vk=[gpu("card", uuid="ab" * 16, memory_bytes=2 * GB), INTEGRATED], gl=[gpu("card", uuid="ab" * 16)])
    assert chosen(Needs(GB)) == "vk:0"
    assert chosen(Needs(3 * GB)) == "vk:1"
    with pytest.raises(DeviceError, match="it has 2048 MiB of memory, and the model needs 3072 MiB"):
        chosen(Needs(3 * GB), device="vk:0")


def test_without_cpu_fallback_a_device_must_hold_the_largest_tensor():
    roomy = {"max_buffer_bytes": GB}
    machine(vk=[gpu("card", replays_recording=True)], gl=[gpu("Iris", "integrated", **roomy)])
    needs = Needs(buffer_bytes=GB // 2)
    assert (chosen(needs), chosen(needs, cpu_fallback=False)) == ("vk:0", "gl:0")
    machine(cl=[gpu("card", **roomy)])
    assert (chosen(), chosen(needs)) == ("vk:0", "cl:0")


def test_a_models_needs_decide_when_it_is_loaded():
    b = GraphBuilder()
    y = b.op("RELU", b.input(np.ones((1024, 1024), np.float32)))
    assert memory_needed([b.graph(y)]).buffer_bytes == 4 << 20
    fakes = machine(vk=[gpu("tiny", memory_bytes=1 << 20)])
    with pytest.warns(FallbackWarning, match="vk:0: it has 1 MiB"):
        model = litegpu.load(b.build(y))
    assert model.report.device is None and fakes["vk"].opened == []
    assert model(*b.samples)[0].sum() == 1 << 20


def test_a_first_choice_that_fails_gives_way_to_the_next():
    fakes = machine(vk=[gpu("broken card", replays_recording=True), INTEGRATED], cl=[gpu("card")])
    assert chosen() == "cl:0"
    assert fakes["vk"].opened == ["broken card"]
    assert chosen(backend="vk") == "vk:1"


@pytest.mark.parametrize("by_environment", [False, True])
@pytest.mark.parametrize(("field", "value"), [("backend", "vk"), ("device", "vk:0")])
def test_what_the_user_names_is_never_replaced(field, value, by_environment, monkeypatch):
    fakes = machine(vk=[gpu("broken card")], cl=[gpu("card")])
    if by_environment:
        monkeypatch.setenv(f"LITEGPU_{field.upper()}", value)
    with pytest.raises(DeviceError, match=r"vk:0: it failed to start.*firmware"):
        chosen(**({} if by_environment else {field: value}))
    assert fakes["cl"].opened == []


def test_options_come_before_the_environment(monkeypatch):
    machine(vk=[gpu("card"), INTEGRATED], cl=[INTEGRATED])
    monkeypatch.setenv("LITEGPU_DEVICE", "vk:1")
    assert chosen() == chosen(backend="vk") == "vk:1"
    assert (chosen(backend="cl"), chosen(device="vk:0")) == ("cl:0", "vk:0")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"backend": "metal"}, "unknown backend 'metal'; the installed ones are: cl, vk"),
        ({"device": "vk:7"}, "no device 'vk:7', only vk:0"),
        ({"device": "0"}, "ids look like"),
        ({"device": "vk:0", "backend": "cl"}, "does not belong"),
        ({"backend": "cl"}, r"cl: it found no device \(install a driver for cl\)"),
    ],
)
def test_a_wrong_name_says_what_there_is(fields, words):
    machine(vk=[gpu("card")], cl=[])
    with pytest.raises(DeviceError, match=words):
        chosen(**fields)


def test_no_device_means_the_cpu_only_if_that_is_allowed():
    machine(vk=[])
    with pytest.warns(FallbackWarning, match="install a driver for vk"):
        assert start_device(Options()).listed is None
    with pytest.raises(DeviceError, match="cpu_fallback is off"):
        chosen(cpu_fallback=False)


def test_the_callers_gl_context_comes_first():
    class Guest(Fake):
        @hookimpl
        def litegpu_adapters(self, gl_context):
            info = gpu("Iris", "integrated", shares_gl_buffers=gl_context is not None)
            return [Adapter(info, partial(self.open, info))]

    machine(vk=[gpu("card")])
    register_backend(Guest("gl"))
    assert (chosen(), chosen(gl_context=object())) == ("vk:0", "gl:0")


NAMED = "@hookimpl\ndef litegpu_backend(): return Backend('bad', 1)\n"
LISTS = NAMED + "@hookimpl\ndef litegpu_adapters(): "
BAD_PLUGINS = {
    "import no_such_binding": "No module named 'no_such_binding'",
    "raise SystemExit(3)": "SystemExit",
    "def (": "SyntaxError",
    "": "no litegpu_backend hook",
    "@hookimpl\ndef litegpu_backend(): return Backend('a:b', 1)": "its name, 'a:b'",
    "@hookimpl\ndef litegpu_backend(): return Backend('bad', 1, remdy='')": "no field 'remdy'",
    NAMED: "it found no device",
    NAMED + "@hookimpl\ndef litegpu_adaptors(): ...": "unknown hook 'litegpu_adaptors'",
    NAMED + "@hookimpl\ndef litegpu_adapters(window): ...": "does not match the plugin API",
    LISTS + "raise OSError('no loader')": "OSError: no loader",
    LISTS + "return ['card']": "AttributeError",
    LISTS + "return [Adapter(GpuInfo(name='x', kind='fast', driver_version=''), None)]": "kind 'fast'",
    LISTS + "return [Adapter(GpuInfo(name=None, kind='discrete', driver_version=''), None)]": "GpuInfo.name is None",
    (
        "@hookimpl\ndef litegpu_backend(settings): return Backend('bad', 2, languages=['wgsl'])\n"
        "@hookimpl\ndef litegpu_adapters(window, power): ...\n"
        "@hookimpl\ndef litegpu_shutdown(): ..."
    ): "written for plugin API 2, and this is 1",
}


@pytest.mark.parametrize("source", BAD_PLUGINS, ids=BAD_PLUGINS.values())
def test_a_bad_plugin_is_reported_and_stops_no_other(source, install):
    install("bad", source)
    install("good", Fake("good", gpu("card")))
    assert ids() == ["good:0"] and chosen() == "good:0"
    assert BAD_PLUGINS[source] in why_missing(discovery.plugins()["bad"])
    with pytest.raises(DeviceError, match=BAD_PLUGINS[source]):
        chosen(backend="bad")


def test_registered_replaces_installed_which_replaces_bundled(install):
    install("bundled-vk", Fake("vk", gpu("bundled vk")))
    install("bundled-cl", Fake("cl", gpu("bundled cl")))
    install("vk", Fake("vk", gpu("installed vk")))
    before = {device.name for device in litegpu.devices()}
    assert before == {"bundled cl", "installed vk"}
    assert register_backend(Fake("vk", gpu("registered vk"))) == "vk"
    assert {device.name for device in litegpu.devices()} == {"bundled cl", "registered vk"}
    unregister_backend("vk")
    assert {device.name for device in litegpu.devices()} == before


def test_registering_what_is_no_plugin_is_an_error():
    with pytest.raises(InputError, match="is no litegpu plugin: it has no litegpu_backend hook"):
        register_backend(object())


def test_a_disabled_plugin_is_not_even_imported(install, monkeypatch):
    install("bundled-crashes", "import os; os.abort()")
    machine(vk=[gpu("card")], cl=[INTEGRATED])
    monkeypatch.setenv("LITEGPU_DISABLE", "crashes, vk,unheard-of")
    assert ids() == ["cl:0"]
    with pytest.raises(DeviceError, match=r"it is disabled \(take it out of LITEGPU_DISABLE\)"):
        chosen(backend="vk")
    monkeypatch.setenv("LITEGPU_DISABLE", "crashes")
    assert ids() == ["vk:0", "cl:0"]
