"""Followers in a kernel's epilogue, and the other slots of its body."""

import re

import numpy as np
import pytest

from litegpu.codegen.fuse_inplace import FuseInplaceUpdate, RemoveUnusedInplaceUpdates
from litegpu.codegen.selectors import resolve
from litegpu.codegen.tokens import replace_words
from litegpu.codegen.transformer import KernelGraph
from litegpu.graph import Tensor
from litegpu.kernels.toolkit.context import Lowering
from litegpu.kernels.toolkit.expression import emit_expression
from litegpu.plugin import GlslDialect, GpuInfo


def code_of(kernel):
    """With each operand under its own name, rather than that of its hidden copy."""
    first, *rest = re.split(r"float (\w+) = float\(hide\((\w+), .*\n", "".join(p.code for p in kernel.compose()))
    names = {}
    for copy, name, code in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        names[copy] = name
        first += replace_words(code, names)
    return first


class Fusing:
    """Kernels over rows of five floats, as the operators' families emit them."""

    def __init__(self, **limits):
        self.ctx = Lowering(GpuInfo(name="", kind="software", driver_version="", **limits))

    def row(self):
        return Tensor("row", (5,), np.dtype(np.float32))

    def producer(self, code="float sum = args.src.Read(out_index);\n$inplace_update:sum$\nargs.dst.Write(sum, 0);"):
        result = self.row()
        self.ctx.emit("producer", code, {"src": self.ctx.read(self.row()), "dst": self.ctx.write(result)}, 1, 5)
        return result

    def follower(self, text, *inputs):
        result = self.row()
        emit_expression(self.ctx, text, inputs, result)
        return result

    def storages(self, *tensors):
        return {self.ctx.views[each].storage for each in tensors}

    def fuse(self, *needed):
        self.graph = KernelGraph(self.ctx.batch.kernels, self.storages(*needed))
        self.graph.apply(FuseInplaceUpdate(self.ctx.info))
        return self.graph.kernels


def test_a_follower_is_spliced_at_every_marker_by_token():
    f = Fusing()
    made = f.producer(
        "$inplace_update:left$ args.dst.Write(left, 0);\n$inplace_update:right$ args.dst.Write(right, 1);"
    )
    (kernel,) = f.fuse(f.follower("my_value_0({0}) + value_01 + p.value_0", made))
    for name in ("left", "right"):
        assert f"{name} = float(my_value_0({name}) + value_01 + p.value_0);" in code_of(kernel)


def test_a_chain_fuses_in_order_and_stores_only_its_end():
    f = Fusing()
    end = f.follower("sin({0})", f.follower("exp({0})", f.follower("abs({0})", f.producer())))
    (kernel,) = f.fuse(end)
    places = [code_of(kernel).index(text) for text in ("abs(sum)", "exp(sum)", "sin(sum)", "args.dst.Write")]
    assert places == sorted(places)
    assert set(kernel.writes) == f.storages(end) and code_of(kernel).count(".Write(") == 1


def test_a_follower_reads_tensors_that_are_ready_and_waits_for_those_that_are_not():
    f = Fusing()
    early, late = f.producer(), f.producer()
    total = f.follower("{0} + {1}", late, early)
    first, second = f.fuse(total)
    assert set(first.writes) == f.storages(early)
    assert set(second.writes) == f.storages(total) and f.storages(early) <= set(second.reads)


def test_a_graph_output_is_not_lost():
    f = Fusing()
    made = f.producer()
    end = f.follower("abs({0})", made)
    (kernel,) = f.fuse(made, end)
    assert set(kernel.writes) == f.storages(made, end)
    assert code_of(kernel).index(".Write(") < code_of(kernel).index("abs(sum)")


def test_a_value_with_another_reader_is_not_lost():
    f = Fusing()
    made = f.producer()
    end, other = f.follower("abs({0})", made), f.row()
    f.ctx.emit(
        "reader", "args.dst.Write(args.src.Read(0), 0);", {"src": f.ctx.read(made), "dst": f.ctx.write(other)}, 1, 5
    )
    fused, reader = f.fuse(end, other)
    assert set(fused.writes) == f.storages(made, end) and set(reader.reads) == f.storages(made)


def test_a_value_whose_readers_all_fuse_is_never_stored():
    f = Fusing()
    made = f.producer()
    end = f.follower("{0} * {1}", made, f.follower("exp({0})", made))
    (kernel,) = f.fuse(end)
    assert set(kernel.writes) == f.storages(end)
    assert "float kept_0 = sum;" in code_of(kernel) and "kept_0 * sum" in code_of(kernel)


@pytest.mark.parametrize(("limit", "bindings"), [(4, [4, 4, 3]), (7, [7])])
def test_fusion_stops_at_the_binding_limit(limit, bindings):
    f = Fusing(max_storage_buffers=limit)
    total = f.producer()
    for _ in range(5):
        total = f.follower("{0} + {1}", total, f.row())
    assert [len(kernel.reads + kernel.writes) for kernel in f.fuse(total)] == bindings


def test_without_a_marker_nothing_fuses_and_unused_markers_are_removed():
    f = Fusing()
    kernels = f.fuse(f.follower("abs({0})", f.producer("args.dst.Write(1.0f, 0);")))
    assert [kernel.takes_followers for kernel in kernels] == [False, True]
    assert f.graph.apply(RemoveUnusedInplaceUpdates()) == 1
    assert not kernels[1].takes_followers and "abs(" in code_of(kernels[1])


def test_fusion_takes_no_comment_or_name_for_a_slot():
    f = Fusing()
    made = f.producer("// $inplace_update:sum$\nfloat inplace_update = 1.0f; args.dst.Write(inplace_update, 0);")
    assert len(f.fuse(f.follower("abs({0})", made))) == 2


def test_a_repeat_is_a_loop_or_is_written_out_as_the_dialect_asks():
    class Rolled(GlslDialect):
        def header(self, shader):
            return ""

    class WrittenOut(Rolled):
        def unrolls(self, shader):
            return True

    f = Fusing()
    f.producer(
        "float a[6]; $repeat:i:2$ $repeat:j:3$ a[i * 3 + j] = args.src.Read(j); $end$ $end$ args.dst.Write(a[5], 0);"
    )
    shader, _ = resolve(f.ctx.batch.kernels[0], 65535)
    rolled, written_out = Rolled().program(shader), WrittenOut().program(shader)
    assert (rolled.count("for ("), rolled.count("a[i * 3 + j]"), "UNROLL" in shader.words) == (2, 1, True)
    assert (written_out.count("for ("), written_out.count("a[i * 3 + j]")) == (0, 6)
    assert re.findall(r"int [ij] = (\d)", written_out) == list("00121012")
