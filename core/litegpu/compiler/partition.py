"""Cuts a graph into batches for the device, nodes for the host, and the control flow between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..descriptors import Storage, View
from ..errors import UnsupportedError
from ..graph import Graph, Node, Origin, Tensor
from ..kernels.toolkit.context import Batch, Lowering
from ..kernels.toolkit.expression import emit_copy, materialise
from ..kernels.toolkit.registry import MOVABLE, Unsupported
from ..runtime.variables import Variables
from .ports import Port, read_port, write_port


@dataclass(eq=False)
class HostStep:
    node: Node


@dataclass(eq=False)
class Loop:
    cond: list[Step]
    flag: Tensor
    body: list[Step]


@dataclass(eq=False)
class Branch:
    flag: Tensor
    then: list[Step]
    otherwise: list[Step]


Step = Batch | HostStep | Loop | Branch


class Replan(Exception):
    """`node` must run on the host after all, which showed only when part of its work had been planned."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


def batches_in(steps: Sequence[Step]) -> Iterator[Batch]:
    for step in steps:
        if isinstance(step, Batch):
            yield step
        elif isinstance(step, Loop):
            yield from batches_in(step.cond + step.body)
        elif isinstance(step, Branch):
            yield from batches_in(step.then + step.otherwise)


class Partitioner:
    """Values stay on the device from batch to batch; the host gets only those that it needs itself."""

    def __init__(self, ctx: Lowering, variables: Variables, refused: Mapping[Node, str] | None = None) -> None:
        self.on_gpu: set[Origin] = set()
        self.on_cpu: dict[Origin, str] = {}
        self._ctx = ctx
        self._variables = variables
        self._steps: list[Step] = []
        self._on_host: set[Tensor] = set()
        self._refused = refused or {}
        self._producers: dict[Tensor, Node] = {}

    def run(self, graph: Graph, external: Mapping[Port, Storage]) -> list[Step]:
        """`external` holds the inputs and outputs that lie in the caller's device memory."""
        ports = {(port.is_output, port.position): port for port in external}
        for position, tensor in enumerate(graph.inputs):
            if port := ports.get((False, position)):
                read_port(self._ctx, tensor, port, external[port])
            else:
                self._on_host.add(tensor)
        self._add_nodes(graph)
        for position, tensor in enumerate(graph.outputs):
            if port := ports.get((True, position)):
                write_port(self._ctx, tensor, port, external[port])
            else:
                self._fetch(tensor)
        return self._finish()

    def _add_nodes(self, graph: Graph) -> None:
        self._ctx.survey(graph)
        self._producers.update(graph.producers())
        for node in graph.nodes:
            try:
                self._add(node)
                self.on_gpu.update(node.origins)
            except Unsupported as refusal:
                self._add_host(node, str(refusal))

    def _add(self, node: Node) -> None:
        if node in self._refused:
            raise Unsupported(self._refused[node])
        if node.op not in ("CALL_ONCE", "READ_VARIABLE", "ASSIGN_VARIABLE", "WHILE", "IF"):
            return self._ctx.lower(node)
        for tensor in node.present_inputs + node.outputs:
            if tensor.dtype.name not in MOVABLE or tensor.size * 4 > self._ctx.info.max_buffer_bytes:
                raise Unsupported(f"the device cannot hold {tensor.dtype.name}{list(tensor.shape)}")
        try:
            self._add_control(node)
        except Unsupported as refusal:
            raise Replan(node, str(refusal)) from None

    def _add_control(self, node: Node) -> None:
        if node.op == "CALL_ONCE":
            self._variables.call_once(node)
        elif node.op == "READ_VARIABLE":
            # A copy, since the value must outlive later assignments.
            state = self._ctx.alias(node.output, node.output.shape, self._variables.view(node, node.output))
            self._copy(state, self._ctx.allocate(node.output))
        elif node.op == "ASSIGN_VARIABLE":
            self._copy(node.input(0), self._variables.view(node, node.input(0)))
        elif node.op == "WHILE":
            self._add_loop(node)
        else:
            self._add_branch(node)

    def _add_host(self, node: Node, reason: str) -> None:
        inner = [each for graph in node.subgraphs for each in graph.walk()]
        if any(each.op in ("READ_VARIABLE", "ASSIGN_VARIABLE") for each in inner):
            raise UnsupportedError(f"{node.op} uses variables, but cannot run on the GPU with them: {reason}")
        if self._variables.on_device(node.attrs.get("variable")):
            raise UnsupportedError(f"{node.op} cannot run on the GPU, where its variable is: {reason}")
        for tensor in node.present_inputs:
            self._fetch(tensor)
        self._close_batch()
        self._steps.append(HostStep(node))
        self._on_host.update(node.outputs)
        self.on_cpu.update({origin: reason for each in [node, *inner] for origin in each.origins})

    def _add_loop(self, node: Node) -> None:
        ctx, (cond, body) = self._ctx, node.subgraphs
        arguments = [ctx.view(tensor) for tensor in node.present_inputs]
        changing = [i for i, tensor in enumerate(body.inputs) if body.outputs[i] is not tensor]
        for i in changing:
            arguments[i] = self._mutable(node.outputs[i])
            self._copy(node.input(i), arguments[i])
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
                self._copy(result, ctx.allocate(results[i]))
        for i, result in results.items():
            self._copy(result, arguments[i])
        self._steps = [*outer, Loop(cond_steps, cond.outputs[0], self._finish())]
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
                self._copy(tensor, view)
            branches.append(self._finish())
        self._steps = [*outer, Branch(flag, *branches)]

    def _enter(self, graph: Graph, arguments: Sequence[View]) -> None:
        self._ctx.views.update(zip(graph.inputs, arguments, strict=True))
        self._add_nodes(graph)

    def _mutable(self, tensor: Tensor) -> View:
        view = self._ctx.allocate(tensor)
        view.storage.mutable = True
        return view

    def _copy(self, source: Tensor, target: View) -> None:
        if source.size:
            emit_copy(self._ctx, source, self._ctx.alias(source, source.shape, target))

    def _fetch(self, tensor: Tensor) -> None:
        if tensor.size and not tensor.is_constant and tensor not in self._on_host:
            try:
                self._ctx.batch.downloads[tensor] = materialise(self._ctx, tensor).storage
            except Unsupported as refusal:
                # A view, such as a broadcast, may stand for more than the device can hold.
                if tensor not in self._producers:
                    raise
                raise Replan(self._producers[tensor], str(refusal)) from None
            self._on_host.add(tensor)

    def _close_batch(self) -> None:
        batch, self._ctx.batch = self._ctx.batch, Batch()
        if batch.kernels or batch.uploads or batch.downloads:
            self._steps.append(batch)

    def _finish(self) -> list[Step]:
        self._close_batch()
        steps, self._steps = self._steps, []
        return steps
