"""What `tflite_runtime.interpreter` and its likes hold after `litegpu.install`."""

from __future__ import annotations

import enum
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar

import numpy as np

from ...backend.choice import named_choice
from ...backend.process import check_not_forked
from ...errors import DeviceError, Error, FallbackWarning, ModelError, UnsupportedError
from ...options import Options
from ...runtime.report import Report
from .. import interpreter
from ..delegate import Delegate
from .announcing import announce, gist
from .installing import current_settings
from .race import Call, race
from .real_litert import NoLiteRT, load_delegate, open_interpreter

__all__ = ["Interpreter", "InterpreterWithCustomOps", "OpResolverType", "SignatureRunner", "load_delegate"]

T = TypeVar("T")
Own = interpreter.Interpreter

_REFUSALS = (UnsupportedError, ModelError, DeviceError)
_LITERT_REFUSALS = (Error, RuntimeError, ValueError, TypeError)
_PRESERVE = "experimental_preserve_all_tensors"


class OpResolverType(enum.Enum):
    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Interpreter(Own):
    """litegpu's interpreter, which hands its model over to the real LiteRT if it cannot run it, or is slower."""

    _litert: Any = None
    _custom_op_registerers: Sequence[Any] = ()

    def __init__(self, *args: Any, options: Options | None = None, **named: Any) -> None:
        self._settings = current_settings()
        self._arguments = dict(inspect.signature(Own).bind(*args, **named).arguments)
        delegates = self._arguments.pop("experimental_delegates", None) or []
        self._delegate = next((each for each in delegates if isinstance(each, Delegate)), None)
        self.options = options or (self._delegate.options if self._delegate else self._settings.options)
        self._source = interpreter.source_of(self._arguments.get("model_path"), self._arguments.get("model_content"))
        path = self._arguments.get("model_path")
        if path:
            self._arguments["model_path"] = os.path.abspath(os.fsdecode(path))
        self._name = os.path.basename(os.fsdecode(path)) if path else f"a model of {len(self._source.read())} bytes"
        self._where = self._why = ""
        self._loaded = self._announced = False
        # Whether the inputs are still those of the last call.
        self._repeatable = False
        self._racing = self._settings.only_if_faster

        if delegates:
            with suppress(NoLiteRT):
                self._use(self._open_litert(delegates), "with the program's own delegate")
                return
        try:
            self._load()
        except _REFUSALS as refusal:
            self._fall_back(refusal, lambda litert: None)

    def _load(self) -> None:
        with warnings.catch_warnings():
            # The line that says where the model runs says this too.
            warnings.simplefilter("ignore", FallbackWarning)
            super().__init__(**self._arguments, options=self.options)
        self._loaded = True
        if self._engine.device is None:
            with suppress(*_LITERT_REFUSALS):
                self._use(self._open_litert(), "on the CPU", "no GPU can be used; `litegpu devices` says why")

    def allocate_tensors(self) -> None:
        self._either(super().allocate_tensors, lambda litert: litert.allocate_tensors())
        if not self._racing:
            self._announce()

    def invoke(self) -> None:
        if self._racing and self._main.is_ready:
            self._race(None, self._main.given(), partial(_main_call, self._main.given()))
        self._either(super().invoke, lambda litert: litert.invoke())
        self._repeatable = True
        if not self._announced:
            self._announce()

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._repeatable = False
        self._either(partial(super().set_tensor, tensor_index, value), lambda it: it.set_tensor(tensor_index, value))

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        if subgraph_index == 0:
            self._expose(tensor_index)
        own = partial(super().get_tensor, tensor_index, subgraph_index)
        return self._either(own, lambda litert: litert.get_tensor(tensor_index, subgraph_index))

    def tensor(self, tensor_index: int) -> Callable[[], Any]:
        own = super().tensor(tensor_index)

        def view() -> Any:
            self._expose(tensor_index)
            if self._loaded and any(tensor.index == tensor_index for tensor in self._main.graph.inputs):
                self._repeatable = False
            return self._either(own, lambda litert: litert.tensor(tensor_index)())

        return view

    def get_signature_runner(self, signature_key: str | None = None) -> Any:
        if self._litert is not None:
            return SignatureRunner(self, signature_key, None)
        return SignatureRunner(self, signature_key, super().get_signature_runner(signature_key))

    @property
    def report(self) -> Report:
        """After a hand-over it is the delegate's, and its last note says why."""
        if self._litert is None:
            return super().report
        report = self._delegate.report if self._delegate else Report(None)
        return replace(report, notes=[*report.notes, f"LiteRT runs it {self._where}: {self._why}".rstrip(": ")])

    def close(self) -> None:
        self._litert = self._delegate = None
        if self._loaded:
            super().close()

    def __getattr__(self, name: str) -> Any:
        if self._litert is None or name.startswith("__"):
            raise AttributeError(f"litegpu's Interpreter has no attribute {name!r}")
        return getattr(self._litert, name)

    def _either(self, own: Callable[[], T], real: Callable[[Any], T]) -> T:
        if self._litert is not None:
            return real(self._litert)
        try:
            return own()
        except _REFUSALS as refusal:
            return self._fall_back(refusal, real)

    def _fall_back(self, refusal: Error, real: Callable[[Any], T]) -> T:
        """Does on LiteRT what litegpu has refused, with the delegate if that helps. If LiteRT cannot, raises."""
        no_device = isinstance(refusal, DeviceError)
        chosen = no_device and named_choice(self.options) != (None, None) and not _is_forked()
        if chosen or not self.options.cpu_fallback or (self._loaded and self._state_has_moved):
            raise refusal
        for delegated in (False,) if no_device else (True, False):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", FallbackWarning)
                    delegate = Delegate(self.options) if delegated else None
                    litert = self._continue_on(self._open_litert([delegate] if delegate else []))
                result = real(litert)
            except _LITERT_REFUSALS as error:
                problem = error
                continue
            self._delegate = delegate
            self._use(litert, "with litegpu's delegate" if delegate else "on the CPU", gist(refusal))
            return result
        aside = problem if isinstance(problem, NoLiteRT) else f"LiteRT fails too: {gist(problem)}"
        raise type(refusal)(f"{refusal}\n{aside}") from refusal.__cause__

    def _open_litert(self, delegates: Sequence[Any] = ()) -> Any:
        registerers = {"custom_op_registerers": self._custom_op_registerers} if self._custom_op_registerers else {}
        return open_interpreter(self._arguments | registerers, delegates)

    def _continue_on(self, litert: Any) -> Any:
        """Brings it to where the program has brought this one."""
        if self._loaded:
            for index, shape in self._main.resized().items():
                litert.resize_tensor_input(index, shape)
            if self._main.is_ready:
                _main_call(self._main.given(), litert)
        return litert

    def _use(self, litert: Any, where: str, why: str = "") -> None:
        self._litert, self._where, self._why = litert, where, why
        self._racing = self._announced = False
        if self._loaded:
            super().close()

    def _expose(self, index: int) -> None:
        """LiteRT hides or overwrites intermediate tensors unless it keeps all, and a hand-over must not lose them."""
        if self._litert is None or not (self._loaded and self._repeatable) or self._arguments.get(_PRESERVE):
            return
        if self._main.has_state or not self._main.is_intermediate(index):
            return
        inputs = {each["index"]: self._litert.get_tensor(each["index"]) for each in self._litert.get_input_details()}
        self._arguments[_PRESERVE] = True
        litert = self._open_litert([self._delegate] if self._delegate else [])
        _main_call(inputs, litert)()
        self._litert = litert

    def _race(self, key: str | None, inputs: Mapping[Any, Any], call_on: Callable[[Any], Call]) -> None:
        """Runs before the first call, whose shapes and values are the program's real ones."""
        self._racing = False
        if self._engine.device is None or self._bindings:
            return
        shapes = sorted((name, np.shape(value)) for name, value in inputs.items())
        hints = sorted((name, str(value)) for name, value in self._arguments.items() if not name.startswith("model_"))
        conditions = [key, shapes, hints, self.options.precision_loss_allowed, self.options.inference_priority]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FallbackWarning)
                times = race(
                    self._engine.cache,
                    [self._engine.context.identity, self._source.snapshot().digest, *conditions],
                    lambda: call_on(Own(**self._arguments, options=self.options)),
                    lambda: call_on(self._open_litert()),
                )
            why = f"{times.litegpu_ms:.3g} ms on {self._engine.device.id}, {times.litert_ms:.3g} ms on the CPU"
            if times.litert_ms < times.litegpu_ms:
                self._use(self._continue_on(self._open_litert()), "on the CPU", why)
        except _LITERT_REFUSALS as error:
            why = f"not timed, as {gist(error)}"
        self._why = why

    def _announce(self) -> None:
        self._announced = True
        if not self._settings.quiet:
            announce(self._name, self.report, self._where, self._why)


def _forwarding(name: str) -> Callable[..., Any]:
    own = getattr(Own, name)

    @wraps(own)
    def method(self: Interpreter, *args: Any, **named: Any) -> Any:
        return self._either(lambda: own(self, *args, **named), lambda litert: getattr(litert, name)(*args, **named))

    return method


for _name in (
    *("resize_tensor_input", "reset_all_variables", "num_subgraphs", "get_signature_list"),
    *("get_input_details", "get_output_details", "get_tensor_details", "_get_full_signature_list"),
    *("_get_tensor_details", "_get_op_details", "_get_ops_details"),
):
    setattr(Interpreter, _name, _forwarding(_name))


class InterpreterWithCustomOps(Interpreter):
    """The registerers serve the real LiteRT, should the model need it."""

    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **named: Any) -> None:
        self._custom_op_registerers = custom_op_registerers or ()
        super().__init__(**named)


class SignatureRunner:
    """It follows its interpreter through a hand-over."""

    def __init__(self, owner: Interpreter, key: str | None, own: Any) -> None:
        self._owner, self._key, self._own = owner, key, own
        # LiteRT's interpreter, and its runner.
        self._real: tuple[Any, Any] = (None, None)
        if own is None:
            self._on(owner._litert)

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        owner = self._owner
        if owner._racing:
            owner._race(self._key, inputs, lambda other: partial(other.get_signature_runner(self._key), **inputs))
        results = owner._either(lambda: self._own(**inputs), lambda litert: self._on(litert)(**inputs))
        if not owner._announced:
            owner._announce()
        return results

    def get_input_details(self) -> dict[str, Any]:
        return self._current().get_input_details()

    def get_output_details(self) -> dict[str, Any]:
        return self._current().get_output_details()

    def _current(self) -> Any:
        return self._own if self._owner._litert is None else self._on(self._owner._litert)

    def _on(self, litert: Any) -> Any:
        if litert is not self._real[0]:
            self._real = litert, litert.get_signature_runner(self._key)
        return self._real[1]


def _main_call(values: Mapping[int, np.ndarray], other: Any) -> Call:
    """Gives `other` these tensors, and returns a whole call with them."""
    shapes = {detail["index"]: tuple(detail["shape"]) for detail in other.get_input_details()}
    for index, value in values.items():
        if value.shape != shapes.get(index):
            other.resize_tensor_input(index, value.shape)
    other.allocate_tensors()
    outputs = [detail["index"] for detail in other.get_output_details() if all(detail["shape"])]

    def feed() -> None:
        for index, value in values.items():
            if value.size:
                other.set_tensor(index, value)

    def call() -> object:
        feed()
        other.invoke()
        return [other.get_tensor(index) for index in outputs]

    feed()
    return call


def _is_forked() -> bool:
    try:
        check_not_forked()
    except DeviceError:
        return True
    return False
