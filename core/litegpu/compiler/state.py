"""Variables on the device. A call assigns to working copies, which become the state only as it ends without failing."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ..codegen.kernel import Arguments
from ..descriptors import Access, Storage, View
from ..errors import UnsupportedError
from ..graph import Graph, Node, Tensor
from ..kernels.toolkit.context import Lowering, lanes_for, stored_type
from ..kernels.toolkit.expression import emit_copy_to
from ..kernels.toolkit.registry import MOVABLE, Unsupported
from ..kernels.toolkit.template import fill, suffix
from .plan import Variable

_COMMIT = "if (args.flag.Read(0) == 0) args.state.Write{0}(args.working.Read{0}(at), at);"


class DeviceState:
    def __init__(self, ctx: Lowering) -> None:
        self.variables: dict[str, tuple[Storage, Variable]] = {}
        self._ctx = ctx
        self._working: dict[str, Tensor] = {}

    def read(self, node: Node) -> None:
        """A copy, since the value must outlive later assignments."""
        emit_copy_to(self._ctx, self._current(node, node.output), self._ctx.allocate(node.output))

    def assign(self, node: Node) -> None:
        key, value = node.attrs["variable"], node.input(0)
        self._stored(node, value)
        # Outside control flow each value gets a storage of its own, which fusion can do away with.
        if not self._is_shared(key):
            self._start_working(key, value)
        emit_copy_to(self._ctx, value, self._ctx.view(self._working[key]))

    def share(self, control: Node) -> None:
        """Gives each variable that a loop or a branch may assign one working copy, whichever way that goes."""
        for node in Graph([control], [], []).walk():
            if node.op != "ASSIGN_VARIABLE" or self._is_shared(node.attrs["variable"]):
                continue
            # What the device cannot hold is assigned on the host.
            with suppress(Unsupported):
                self._ctx.check_holds(value := node.input(0))
                if value.dtype.name in MOVABLE:
                    before, view = self._current(node, value), self._start_working(node.attrs["variable"], value)
                    view.storage.mutable = True
                    emit_copy_to(self._ctx, before, view)

    def commit(self) -> None:
        """Goes last in the last batch. An earlier failure has raised by then, and one in this batch sets its flag."""
        ctx = self._ctx
        for key, working in self._working.items():
            view = View.whole(self.variables[key][0])
            if ctx.batch.flag is None or not working.size:
                emit_copy_to(self._ctx, working, view)
                continue
            lanes = lanes_for(working.dtype, working.size)
            state, flag = ctx.write(ctx.alias(working, working.shape, view)), replace(ctx.flag(), access=Access.READ)
            args: Arguments = {"flag": flag, "working": ctx.read(working), "state": state}
            ctx.emit_each("commit", "at", working.size, fill(_COMMIT, suffix(lanes)), args, lanes)

    def _is_shared(self, key: str) -> bool:
        return key in self._working and self._ctx.view(self._working[key]).storage.mutable

    def _start_working(self, key: str, like: Tensor) -> View:
        self._working[key] = self._ctx.scratch(like.shape, like.dtype)
        return self._ctx.allocate(self._working[key])

    def _current(self, node: Node, like: Tensor) -> Tensor:
        stored, working = self._stored(node, like), self._working.get(node.attrs["variable"])
        return self._ctx.alias(like, like.shape, self._ctx.view(working) if working else View.whole(stored))

    def _stored(self, node: Node, value: Tensor) -> Storage:
        key, stored = node.attrs["variable"], stored_type(value.dtype)
        wanted = Variable(key, value.size, stored.dtype, node.attrs.get("initial"))
        storage, known = self.variables.setdefault(key, (Storage(key, value.size, stored, mutable=True), wanted))
        if (known.size, known.dtype) != (wanted.size, wanted.dtype):
            raise changed_variable(key)
        if known.initial is None:
            self.variables[key] = storage, wanted
        return storage


def changed_variable(key: str) -> UnsupportedError:
    return UnsupportedError(f"the variable {key!r} changes its size or type, which a device's cannot")
