"""graph, GpuInfo, settings -> Plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..backend.info import GpuInfo
from ..codegen.selectors import selectors_used
from ..descriptors import Access, Storage, TensorDescriptor
from ..graph import CUSTOM, Graph, Origin, Shape, Tensor
from ..graph.sizes import current, tracing
from ..kernels.toolkit.context import Draft, Lowering
from ..kernels.toolkit.registry import Build
from ..ops.quantized.rules import is_quantized
from ..passes import optimize, specialize
from ..passes.inference import check_tensor_size
from ..passes.optional.keep_precision import ranks_floats
from ..passes.required import without_integer_arithmetic
from .fusion import fuse
from .guarding import guard_updates
from .host_steps import own
from .linking import Linker
from .memory_plan import MemoryPlan, Usage, plan_memory
from .merging import merge_side_by_side
from .partition import Partitioner
from .plan import Block, Plan, Region
from .ports import Port
from .schedule import Timeline


@dataclass(frozen=True)
class Settings:
    """All that a plan depends on, beside the graph and the device."""

    # Of the inputs; None for those that the graph has.
    shapes: tuple[Shape, ...] | None = None
    # For each axis of each input: 0 to bake its size, or else a number that those of one run-time size share.
    varying: tuple[Shape, ...] = ()
    # Of the variables that earlier plans have met.
    variable_shapes: Mapping[str, Shape] = field(default_factory=dict)
    # The inputs and outputs that lie in the caller's device memory.
    ports: tuple[Port, ...] = ()
    half: bool = False
    # With `half`, an input that is only patched and returned, as a decoder's cache is, comes and goes as halves.
    # Whatever `half` is, a call that fails may then spoil it.
    half_caches: bool = False
    priority: str = "auto"
    # False leaves out every optional pass and all fusion, to check them against.
    optimized: bool = True
    # A variant's name for some keys of `Plan.offered`. For the others, the one at place `trial` is taken.
    choices: Mapping[str, str] = field(default_factory=dict)
    trial: int = 0
    # For some of those keys, the registers that a thread may have, where the first choice has spilled.
    registers: Mapping[str, int] = field(default_factory=dict)
    # A plugin's own.
    passes: Sequence[Callable[[Graph], Graph]] = ()
    kernels: Mapping[str, Sequence[Build]] = field(default_factory=dict)

    @property
    def may_round_through_floats(self) -> bool:
        """Whether quantised operators may be computed in floats. A custom operator gets real values either way."""
        return bool(self.passes or any(not op.startswith(CUSTOM) for op in self.kernels))


def compile_graph(graph: Graph, info: GpuInfo, settings: Settings) -> Plan:
    """`graph` must be lowered. Touches no driver, changes nothing, and gives equal plans for equal arguments.

    Raises DynamicShape if a shape depends on the data.
    """
    if not settings.varying:
        return _best_plan(graph, info, settings)
    with tracing() as trace:
        shapes = trace.inputs(settings.shapes or (), settings.varying)
        plan = _best_plan(graph, info, replace(settings, shapes=shapes))
    return replace(plan, formulas=list(trace.rows))


def _best_plan(graph: Graph, info: GpuInfo, settings: Settings) -> Plan:
    """A chain of products does without the tensor between them, but holds its input and its output at once."""
    ways = (True, False) if settings.priority == "min_memory_usage" else (True,)
    return min((_compile(graph, info, settings, chains) for chains in ways), key=lambda plan: current(sum(plan.arena)))


def _compile(graph: Graph, info: GpuInfo, settings: Settings, chains: bool) -> Plan:
    variable_shapes = dict(settings.variable_shapes)
    graph, ctx = _prepared(graph, info, settings, variable_shapes)
    ctx.chains = chains
    if settings.half and settings.half_caches and info.fp16_storage:
        ctx.half_inputs = _caches(graph)
    ports = {port: port.storage(graph) for port in settings.ports}
    cut = Partitioner(ctx)
    steps = cut.run(graph, ports)
    _fuse_batches(ctx, cut.drafts.values(), ports.values(), settings.optimized)
    _narrow(cut.drafts.values())
    for batch, draft in () if settings.half_caches else cut.drafts.items():
        batch.guarded = guard_updates(draft, info)
    # A plugin's own kernel was promised a dispatch to itself.
    apart = settings.priority == "min_memory_usage" or any(node.op in settings.kernels for node in graph.walk())
    timed = ctx.offered.keys() - settings.choices.keys() if settings.priority == "min_latency" else ()
    for draft in cut.drafts.values() if settings.optimized and not apart else ():
        draft.kernels = merge_side_by_side(draft.kernels, info, timed)

    places = {storage: Region("port", number, 0, port.nbytes) for number, (port, storage) in enumerate(ports.items())}
    for number, (storage, _) in enumerate(cut.state.variables.values()):
        places[storage] = Region("variable", number, 0, storage.nbytes)
    # Kernels keep the file's order, at the price of barriers, only if that is asked for and needs less memory.
    timelines = [Timeline(steps, cut.drafts, side_by_side=True)]
    timelines += [Timeline(steps, cut.drafts, side_by_side=False)] if settings.priority == "min_memory_usage" else []
    timeline, usages, memory = min(
        (_placed(each, places, info) for each in timelines), key=lambda it: current(it[2].nbytes)
    )
    blocks: list[Block] = []
    for (storage, usage), (buffer, offset) in zip(usages.items(), memory.places, strict=True):
        places[storage] = Region("arena", buffer, offset, usage.size, len(blocks))
        blocks.append(Block(storage.name, buffer, offset, *usage))

    linker = Linker(info, places)
    for batch, kernels in timeline.orders.items():
        linker.fill(batch, cut.drafts[batch], kernels)
    # An output that stays with the caller is a tensor that nothing makes.
    staying = {port.position for port in ports if port.is_output}
    return Plan(
        inputs=graph.inputs,
        outputs=[t.like(value=None) if position in staying else own(t) for position, t in enumerate(graph.outputs)],
        steps=steps,
        shaders=list(linker.shaders),
        weights=linker.weights,
        arena=memory.buffer_sizes,
        blocks=blocks,
        variables=[variable for _, variable in cut.state.variables.values()],
        host_variables=cut.host_variables,
        variable_shapes=variable_shapes,
        initialisers=cut.initialisers,
        on_gpu=sorted(cut.on_gpu - cut.on_cpu.keys()),
        on_cpu=sorted(cut.on_cpu.items()),
        offered=ctx.offered,
        sizes=linker.sizes,
    )


def refusals(graph: Graph, info: GpuInfo, settings: Settings) -> dict[Origin, str]:
    """What the graph's plan would leave to the host, and why, for a part of the work of making it."""
    graph, ctx = _prepared(graph, info, settings, dict(settings.variable_shapes))
    cut = Partitioner(ctx)
    cut.run(graph, {})
    return cut.on_cpu


def _prepared(
    graph: Graph, info: GpuInfo, settings: Settings, variable_shapes: dict[str, Shape]
) -> tuple[Graph, Lowering]:
    shapes = [tensor.shape for tensor in graph.inputs] if settings.shapes is None else settings.shapes
    shapes_vary = any(tensor.shape_signature for tensor in graph.inputs)
    graph = specialize(graph, shapes, variable_shapes)
    if (floats := _in_floats(graph, settings)) is not None:
        graph = specialize(floats, shapes, variable_shapes)
    for own_pass in settings.passes:
        graph = own_pass(graph)
    if settings.optimized:
        graph = optimize(graph, info, settings.half, shapes_vary)
    # Scores that are left must be held after all.
    for tensor in (tensor for node in graph.walk() for tensor in node.outputs):
        check_tensor_size(tensor)

    half = settings.half and info.fp16_storage and not ranks_floats(graph)
    tuning = settings.choices, settings.trial, settings.registers
    return graph, Lowering(info, half, shapes_vary, settings.priority, settings.kernels, *tuning)


def _in_floats(graph: Graph, settings: Settings) -> Graph | None:
    """The graph without integer arithmetic, if a plugin's own passes or kernels were promised that."""
    if not settings.may_round_through_floats or not any(is_quantized(t) for n in graph.walk() for t in n.outputs):
        return None
    floats = without_integer_arithmetic(graph)
    promised = any(node.op in settings.kernels and not node.op.startswith(CUSTOM) for node in floats.walk())
    return floats if settings.passes or promised else None


def _caches(graph: Graph) -> set[Tensor]:
    """Those of whole 4-vectors, which are how halves are written."""
    readers, outputs = graph.readers(), set(graph.outputs)
    outputs |= {node.input(0) for node in graph.nodes if "unrounded" in node.attrs}
    patched = {node.input(0) for node in graph.nodes if node.op == "DYNAMIC_UPDATE_SLICE" and node.output in outputs}
    caches: set[Tensor] = set()
    for tensor in graph.inputs:
        forms = [tensor]
        # The model computes with a view of one that it declares as float16.
        if tensor.dtype.name == "float16":
            forms += [node.output for node in readers[tensor] if node.op == "DEQUANTIZE"]
        alone = all(len(readers[form]) == 1 and form not in outputs for form in forms)
        if alone and forms[-1] in patched and forms[-1].dtype.name == "float32" and tensor.size % 4 == 0:
            caches.update(forms)
    return caches


def _fuse_batches(ctx: Lowering, drafts: Iterable[Draft], ports: Iterable[Storage], enabled: bool) -> None:
    reads = {draft: Counter(storage for kernel in draft.kernels for storage in kernel.reads) for draft in drafts}
    uses = Counter(ports)
    for draft, own_reads in reads.items():
        uses.update(own_reads)
        uses.update(draft.downloads.values())
    for draft, own_reads in reads.items():
        made = {storage for kernel in draft.kernels for storage in kernel.writes}
        draft.kernels = fuse(ctx, draft.kernels, [s for s in made if uses[s] > own_reads[s]], enabled)


def _narrow(drafts: Iterable[Draft]) -> None:
    """Stores as halves or bytes what may be, if each writer owns whole words: no device then needs narrow stores."""
    wide: set[Storage] = set()
    made: set[Storage] = set()
    for draft in drafts:
        wide.update(draft.downloads.values())
        for kernel in draft.kernels:
            if not any(storage.may_narrow for storage in kernel.writes):
                continue
            used = selectors_used(kernel.compose())
            for name, arg in kernel.arguments.items():
                if isinstance(arg, TensorDescriptor) and Access.WRITE in arg.access:
                    (made if arg.for_selectors(used.get(name, set())).lanes == 4 else wide).add(arg.view.storage)
    for storage in made - wide:
        if storage.may_narrow and not storage.mutable:
            storage.data_type = storage.narrow_type


def _placed(
    timeline: Timeline, elsewhere: Mapping[Storage, Region], info: GpuInfo
) -> tuple[Timeline, dict[Storage, Usage], MemoryPlan]:
    usages = {
        storage: Usage(storage.nbytes, first, last)
        for storage, (first, last) in timeline.spans.items()
        if storage.value is None and storage not in elsewhere
    }
    return (
        timeline,
        usages,
        plan_memory(list(usages.values()), max(info.offset_alignment, 16), max(info.max_buffer_bytes, 1)),
    )
