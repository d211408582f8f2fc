"""Reading and writing at positions held in a tensor."""

from __future__ import annotations

import numpy as np

from ...graph import Tensor
from ..builder import GraphBuilder
from .registry import case
from .samples import booleans, floats, integers


@case("gather")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 3, 5, 8)
    return [
        b.op("GATHER", x, integers(b, 2, 3, low=0, high=5), axis=1),
        b.op("GATHER", x, [7, 0, 0, 3, 2], axis=-1),
        b.op("GATHER", x, integers(b, low=1, high=3)),
    ]


@case("gather_other_types")
def _(b: GraphBuilder) -> list[Tensor]:
    indices = integers(b, 5, low=0, high=7, dtype=np.int64)
    return [b.op("GATHER", x, indices) for x in (integers(b, 7, 3, high=2**30), booleans(b, 7))]


@case("gather_batched")
def _(b: GraphBuilder) -> list[Tensor]:
    x, indices = floats(b, 2, 3, 5, 3), integers(b, 2, 3, 4, low=0, high=5)
    return [b.op("GATHER", x, indices, axis=2, batch_dims=batch) for batch in (1, -1)]


@case("gather_nd")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 3, 4, 5)
    return [
        b.op("GATHER_ND", x, integers(b, 2, 3, 2, low=0, high=3)),
        b.op("GATHER_ND", x, b.input(np.array([[2, 3, 4], [0, 1, 3]], np.int64))),
        b.op("GATHER_ND", x, [2]),
    ]


@case("embedding_lookup")
def _(b: GraphBuilder) -> list[Tensor]:
    ids = integers(b, 5, low=0, high=11)
    return [b.op("EMBEDDING_LOOKUP", ids, table) for table in (b.random(11, 8), floats(b, 11, 3, 3))]


@case("one_hot")
def _(b: GraphBuilder) -> list[Tensor]:
    # An index out of range is no error here: its row is all off.
    indices = b.input([[0, 4, -1], [5, 2, 2]])
    return [b.op("ONE_HOT", indices, 5, floats(b), -0.5, axis=-1), b.op("ONE_HOT", indices, 3, 7, 1, axis=1)]


@case("scatter_nd")
def _(b: GraphBuilder) -> list[Tensor]:
    repeating = b.input([[[0, 1], [2, 3]], [[0, 1], [1, 0]]])
    return [
        b.op("SCATTER_ND", repeating, floats(b, 2, 2, 5), [3, 4, 5]),
        b.op("SCATTER_ND", [[4], [1], [4]], integers(b, 3), [7]),
    ]


@case("dynamic_update_slice")
def _(b: GraphBuilder) -> list[Tensor]:
    x, update = floats(b, 3, 6, 5), floats(b, 2, 2, 3)
    starts = (b.input([1, 3, 1]), b.input([-2, 9, 3]), [0, 5, 1])
    return [b.op("DYNAMIC_UPDATE_SLICE", x, update, start) for start in starts]


@case("reverse_sequence")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 3, 4, 5)
    return [
        b.op("REVERSE_SEQUENCE", x, b.input([4, 0, 3]), batch_dim=0, seq_dim=1),
        b.op("REVERSE_SEQUENCE", x, np.array([1, 2, 3, 3, 2], np.int64), batch_dim=2, seq_dim=0),
    ]


@case("matrix_diagonals")
def _(b: GraphBuilder) -> list[Tensor]:
    diagonal = floats(b, 2, 3)
    matrices = (floats(b, 2, 3, 5), floats(b, 2, 4, 3))
    return [b.op("MATRIX_DIAG", diagonal), *(b.op("MATRIX_SET_DIAG", x, diagonal) for x in matrices)]


@case("sparse_to_dense")
def _(b: GraphBuilder) -> list[Tensor]:
    return [
        b.op("SPARSE_TO_DENSE", b.input([[0, 1], [2, 4]]), [3, 5], floats(b, 2), 0.5, dtype=np.float32),
        b.op("SPARSE_TO_DENSE", b.input([1, 4, 5]), [7], integers(b), -1),
    ]


@case("segment_sum")
def _(b: GraphBuilder) -> Tensor:
    return b.op("SEGMENT_SUM", floats(b, 6, 5), [0, 0, 1, 2, 2, 2])


@case("unsorted_segments")
def _(b: GraphBuilder) -> list[Tensor]:
    x, ids = floats(b, 2, 3, 5), b.input([[2, 0, -1], [2, 1, 0]])
    outputs = [b.op(f"UNSORTED_SEGMENT_{kind}", x, ids, 4) for kind in ("SUM", "PROD")]
    n = integers(b, 2, 3)
    return [*outputs, *(b.op(f"UNSORTED_SEGMENT_{kind}", n, ids, 4) for kind in ("MAX", "MIN"))]


@case("bucketize")
def _(b: GraphBuilder) -> Tensor:
    return b.op("BUCKETIZE", b.input(np.arange(-6, 7) / 2), boundaries=[-1.0, 0.25, 2.0], dtype=np.int32)


@case("where")
def _(b: GraphBuilder) -> Tensor:
    condition = b.input([[True, False, True], [False, False, True]])
    return b.op("WHERE", condition, dtype=np.int64, shape=(3, 2))


@case("unique")
def _(b: GraphBuilder) -> list[Tensor]:
    return b.op("UNIQUE", b.input([5, 2, 5, 9, -1, 2, 2]), shape=[(4,), (7,)])


@case("gather_evenly_spaced")
def _(b: GraphBuilder) -> Tensor:
    x = b.op("TRANSPOSE", floats(b, 9, 2, 3), [1, 0, 2])
    frames = 2 * np.arange(3, dtype=np.int32)[:, None] + np.arange(4, dtype=np.int32)
    picks = [b.op("GATHER", x, indices, axis=1) for indices in (frames, [[8, 5, 2, 2]], [[7, 5, 3, 1]], [[4] * 4])]
    return b.op("CONCATENATION", *picks, axis=1)


@case("rows_of_whole_vectors")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 3, 5, 8)
    return [
        b.op("DYNAMIC_UPDATE_SLICE", x, floats(b, 2, 1, 8), b.input([1, 3, 2])),
        b.op("SLICE", x, b.input([1, 2, 0]), [2, 2, 8]),
        b.op("REVERSE_SEQUENCE", x, b.input([5, 2, 3]), batch_dim=0, seq_dim=1),
        b.op("SCATTER_ND", b.input([[3], [0], [3]]), x, [4, 5, 8]),
        b.op("MIRROR_PAD", x, [[1, 2], [0, 0], [0, 0]], mode="REFLECT"),
    ]
