"""Cuts a graph into batches for the device, nodes for the host, and the control flow between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..descriptors import Storage, View
from ..graph import Graph, Node, Origin, Tensor
from ..kernels.toolkit.context import Draft, Lowering
from ..kernels.toolkit.expression import emit_copy_to, materialise
from ..kernels.toolkit.registry import MOVABLE, Unsupported
from ..passes.inference import describe
from .host_steps import node_steps, own
from .plan import Batch, Branch, Loop, Step
from .ports import Port, read_port, write_port
from .state import DeviceState

_CONTROL = ("CALL_ONCE", "READ_VARIABLE", "ASSIGN_VARIABLE", "WHILE", "IF")


class Partitioner:
    """Values stay on the device from batch to batch; the host gets only those that it needs itself."""

    def __init__(self, ctx: Lowering) -> None:
        self.on_gpu: set[Origin] = set()
        self.on_cpu: dict[Origin, str] = {}
        # Each is yet to be filled in from its draft.
        self.drafts: dict[Batch, Draft] = {}
        self.state = DeviceState(ctx)
        self.host_variables: dict[str, str] = {}
        self.initialisers: list[Step] = []
        self._ctx = ctx
        self._steps: list[Step] = []
        self._on_host: set[Tensor] = set()

    def run(self, graph: Graph, external: Mapping[Port, Storage]) -> list[Step]:
        """`external` holds the inputs and outputs that lie in the caller's device memory."""
        ports = {(port.is_output, port.position): port for port in external}
        for position, tensor in enumerate(graph.inputs):
            if port := ports.get((False, position)):
                read_port(self._ctx, tensor, port, external[port])
            else:
                self._on_host.add(tensor)
        self._add_outermost(graph)
        for position, tensor in enumerate(graph.outputs):
            if port := ports.get((True, position)):
                write_port(self._ctx, tensor, port, external[port])
            else:
                self._fetch(tensor)
        self.state.commit()
        return self._finish()

    def _add_outermost(self, graph: Graph) -> None:
        """A node may write over what was uploaded for an input, if no later node needs any view of that."""
        ctx, inputs = self._ctx, set(graph.inputs) & self._on_host
        last = {tensor: position for position, node in enumerate(graph.nodes) for tensor in node.present_inputs}
        last |= dict.fromkeys(graph.outputs, len(graph.nodes))
        uploaded: set[Storage] = set()
        needed_until: dict[Storage, int] = {}

        def is_spent(tensor: Tensor) -> bool:
            storage = ctx.view(tensor).storage
            return (tensor in inputs or storage in uploaded) and max(needed_until.get(storage, 0), last[tensor]) <= now

        for now, node in enumerate(graph.nodes):  # noqa: B007
            ctx.is_spent = None if node.subgraphs else is_spent
            self._add_node(node)
            ctx.is_spent = None
            for tensor in node.present_inputs + node.outputs:
                if view := ctx.views.get(tensor):
                    needed_until[view.storage] = max(needed_until.get(view.storage, 0), last.get(tensor, 0))
                    uploaded.update([view.storage] if tensor in inputs else [])

    def _add_node(self, node: Node) -> None:
        try:
            self._add(node)
            self.on_gpu.update(node.origins)
        except Unsupported as refusal:
            self._add_host(node, str(refusal))

    def _add(self, node: Node) -> None:
        if not self._ctx.info.max_buffer_bytes:
            raise Unsupported("there is no usable GPU")
        if node.op not in _CONTROL:
            return self._ctx.lower(node)
        if node.op == "CALL_ONCE":
            self.initialisers += node_steps(node, static=False)
            return
        # All that it will copy is checked first, since its steps cannot be taken back.
        for tensor in [*node.present_inputs, *node.outputs, *(t for graph in node.subgraphs for t in graph.outputs)]:
            if tensor.dtype.name not in MOVABLE:
                raise Unsupported(f"the device cannot hold {tensor.dtype.name}{list(tensor.shape)}")
            self._ctx.check_holds(tensor)
        if node.op == "READ_VARIABLE":
            return self.state.read(node)
        if node.op == "ASSIGN_VARIABLE":
            return self.state.assign(node)
        self.state.share(node)
        return self._add_loop(node) if node.op == "WHILE" else self._add_branch(node)

    def _add_host(self, node: Node, reason: str) -> None:
        nodes = list(Graph([node], [], []).walk())
        for each in nodes:
            if "variable" in each.attrs:
                self.host_variables[each.attrs["variable"]] = f"{node.op} cannot run on the GPU: {reason}"
        for tensor in node.present_inputs:
            self._fetch(tensor)
        self._close_batch()
        self._steps += node_steps(node, static=True)
        self._on_host.update(node.outputs)
        self.on_cpu.update({origin: reason for each in nodes for origin in each.origins})

    def _add_loop(self, node: Node) -> None:
        ctx, (cond, body) = self._ctx, node.subgraphs
        arguments = [ctx.view(tensor) for tensor in node.present_inputs]
        changing = [i for i, tensor in enumerate(body.inputs) if body.outputs[i] is not tensor]
        for i in changing:
            arguments[i] = self._mutable(node.outputs[i])
            emit_copy_to(self._ctx, node.input(i), arguments[i])
        outer = self._finish()

        self._enter(cond, arguments)
        self._fetch(cond.outputs[0])
        cond_steps = self._finish()

        self._enter(body, arguments)
        # All new values are made before any old one is overwritten.
        carried = {arguments[i].storage for i in changing}
        results = {i: body.outputs[i] for i in changing}
        for i, result in results.items():
            if ctx.view(result).storage in carried:
                results[i] = result.like(needs_fp32=True)
                emit_copy_to(self._ctx, result, ctx.allocate(results[i]))
        for i, result in results.items():
            emit_copy_to(self._ctx, result, arguments[i])
        self._steps = [*outer, Loop(describe(node), cond_steps, own(cond.outputs[0]), self._finish())]
        ctx.views.update(zip(node.outputs, arguments, strict=True))

    def _add_branch(self, node: Node) -> None:
        flag, *rest = node.present_inputs
        arguments = [self._ctx.view(tensor) for tensor in rest]
        results = [self._mutable(tensor) for tensor in node.outputs]
        self._fetch(flag)
        outer, branches = self._finish(), []
        for graph in node.subgraphs:
            self._enter(graph, arguments)
            for tensor, view in zip(graph.outputs, results, strict=True):
                emit_copy_to(self._ctx, tensor, view)
            branches.append(self._finish())
        self._steps = [*outer, Branch(own(flag), *branches)]

    def _enter(self, graph: Graph, arguments: Sequence[View]) -> None:
        self._ctx.views.update(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            self._add_node(node)

    def _mutable(self, tensor: Tensor) -> View:
        view = self._ctx.allocate(tensor)
        view.storage.mutable = True
        return view

    def _fetch(self, tensor: Tensor) -> None:
        if tensor.size and not tensor.is_constant and tensor not in self._on_host:
            self._ctx.batch.downloads[tensor] = materialise(self._ctx, tensor).storage
            self._on_host.add(tensor)

    def _close_batch(self) -> None:
        draft, self._ctx.batch = self._ctx.batch, Draft()
        if draft.kernels or draft.uploads or draft.downloads:
            self._steps.append(batch := Batch([], [], [], None, draft.errors))
            self.drafts[batch] = draft

    def _finish(self) -> list[Step]:
        self._close_batch()
        steps, self._steps = self._steps, []
        return steps
