"""Checks of each descriptor's selectors, as the backend's dialect writes them."""

from __future__ import annotations

from functools import partial

import numpy as np

from ...descriptors import (
    Access,
    BufferDescriptor,
    DataType,
    Layout,
    LinearStorageType,
    MemoryType,
    TensorLinearDescriptor,
)
from ..compare import assert_close
from .registry import check, needs
from .rig import Rig, output, per_index, tensor

_FLOATS = (DataType.FLOAT32, DataType.FLOAT16)
_LINEAR_KINDS = {
    "global": (LinearStorageType.BUFFER, MemoryType.GLOBAL),
    "constant": (LinearStorageType.BUFFER, MemoryType.CONSTANT),
    "texture": (LinearStorageType.TEXTURE_2D, MemoryType.GLOBAL),
}


def _values(rig: Rig, dtype: np.dtype, *shape: int) -> np.ndarray:
    """Distinct enough, and exact in `dtype`, in float32 and as an int once truncated."""
    if dtype == np.float16:
        needs(rig.info.fp16_storage, "fp16 storage")
    if dtype.kind == "f":
        return (rig.rng.integers(-2000, 2000, shape) / 4).astype(dtype)
    return rig.random(*shape, dtype=dtype) >> (8 if dtype.itemsize == 4 else 0)


def _linear(kind: str, element_type: DataType, rig: Rig) -> None:
    needs(kind != "constant" or rig.info.max_constant_buffers, "constant buffers")
    needs(kind != "texture" or rig.info.max_textures, "textures")
    storage_type, memory_type = _LINEAR_KINDS[kind]
    values = _values(rig, element_type.dtype, 13)
    row = TensorLinearDescriptor(storage_type, element_type, memory_type)
    row.upload_linear_data(values, aligned_size=5)
    padded = np.pad(values.astype(np.float32), (0, 7)).reshape(5, 4)
    forms = {
        "args.row.Read(i)": padded,
        "args.row.Read(args.row.Length() - 1 - i)": padded[::-1],
        "to_vec4(args.row.Read<int>(i))": np.trunc(padded),
    }
    # A pointer gives elements as they are stored, and each language stores halves its own way.
    if storage_type is LinearStorageType.BUFFER and element_type is DataType.FLOAT32:
        forms["args.row.GetPtr()[i]"] = padded
    _compare_forms(rig, forms, row=row)


def _compare_forms(rig: Rig, forms: dict[str, np.ndarray], **args: object) -> None:
    """Each form is a vec4 expression of `i`, with the rows that it must give."""
    count = len(next(iter(forms.values())))
    dst = output(len(forms), count, 4)
    code = "\n".join(f"args.dst.Write4({form}, {k}, i, 0);" for k, form in enumerate(forms))
    rig.run(per_index(count, code, dst=dst, **args))
    for (form, want), got in zip(forms.items(), rig.result(dst), strict=True):
        assert_close(got, want.astype(np.float32), 0, name=form)


for _kind in _LINEAR_KINDS:
    for _type in _FLOATS:
        check(f"selectors/linear_{_kind}_{_type.value}")(partial(_linear, _kind, _type))


@check("selectors/linear_kinds_together")
def _linear_together(rig: Rig) -> None:
    """APIs that number each kind of binding apart must keep them apart."""
    info = rig.info
    needs(info.max_constant_buffers > 1 and info.max_textures > 1, "constant buffers beside textures")
    rows, forms = {}, {}
    for k, kind in enumerate(["texture", "global", "constant"] * 2):
        rows[f"row{k}"] = row = TensorLinearDescriptor(_LINEAR_KINDS[kind][0], memory_type=_LINEAR_KINDS[kind][1])
        forms[f"args.row{k}.Read(i)"] = values = rig.random(3, 4)
        row.upload_linear_data(values)
    _compare_forms(rig, forms, **rows)


def _buffer(data_type: DataType, rig: Rig) -> None:
    values = _values(rig, data_type.dtype, 7, 4)
    args = {"wide": BufferDescriptor(values)}
    forms = {"args.wide.Read<float>(args.wide.Length() - 1 - i)": values[::-1]}
    if data_type.dtype.itemsize > 1:
        args["narrow"] = BufferDescriptor(values, element_size=1)
        forms[f"vec4({', '.join(f'args.narrow.Read<float>(4 * i + {k})' for k in range(4))})"] = values
    if data_type.dtype.itemsize == 4:
        forms["vec4(float(args.narrow.GetPtr()[i]))"] = values.reshape(-1, 1)[:7].repeat(4, 1)
    _compare_forms(rig, forms, **args)


def _tensor_reads(data_type: DataType, rig: Rig) -> None:
    values = _values(rig, data_type.dtype, 3, 2, 4)
    rows = values.reshape(6, 4)
    # A descriptor binds 4-wide only if all its selectors are, so each way needs one of its own.
    forms = {
        "args.wide.Read4<float>(4 * i)": rows,
        "args.wide.Read4<float>(i / args.wide.Dim<1>(), i % 2, 0)": rows,
        "args.narrow.Read4<float>(4 * i)": rows,
        "vec4(args.narrow.Read<float>(args.narrow.Length() - 1 - i))": values.reshape(-1, 1)[:-7:-1].repeat(4, 1),
        "vec4(float(args.narrow.Read<int>(i / 2, i % 2, 3)))": np.trunc(rows[:, 3:].astype(np.float32)).repeat(4, 1),
    }
    _compare_forms(rig, forms, wide=tensor(values), narrow=tensor(values))


# An int64 is no concern of a dialect: it is read as words.
for _type in (each for each in DataType if each is not DataType.INT64):
    check(f"selectors/buffer_{_type.value}")(partial(_buffer, _type))
    if _type is not DataType.UINT32:
        check(f"selectors/tensor_read_{_type.value}")(partial(_tensor_reads, _type))


def _layouts(stored: np.ndarray) -> dict[str, tuple[Layout | None, np.ndarray]]:
    """Views of 24 elements of a (4, 6, 8) array, each with NumPy's view of the same."""
    dense, shape = Layout.dense(stored.size), stored.shape
    corner = dense.sliced(shape, (0, 0, 0), (4, 3, 2), (1, 1, 1))
    column = dense.sliced(shape, (1, 0, 3), (1, 6, 1), (1, 1, 1))
    assert corner is not None and column is not None
    return {
        "aligned": (dense.sliced(shape, (2, 1, 4), (2, 3, 4), (1, 1, 1)), stored[2:, 1:4, 4:]),
        "shifted": (dense.sliced(shape, (0, 3, 1), (2, 3, 4), (1, 1, 1)), stored[:2, 3:, 1:5]),
        "reversed": (dense.sliced(shape, (1, 5, 7), (2, 3, 4), (2, -2, -2)), stored[1::2, ::-2, ::-2]),
        "transposed": (corner.transposed((4, 3, 2), (2, 1, 0)), stored[:, :3, :2].T),
        "broadcast": (column.broadcast((6, 1), (6, 4)), np.broadcast_to(stored[1, :, 3:4], (6, 4))),
    }


@check("selectors/tensor_layouts_read")
def _layouts_read(rig: Rig) -> None:
    stored = rig.random(4, 6, 8)
    for names in (("aligned", "shifted", "reversed"), ("transposed", "broadcast")):
        args, forms = {}, {}
        for name in names:
            layout, want = _layouts(stored)[name]
            args[name] = tensor(stored, layout=layout, shape=(2, 3, 4))
            forms[f"args.{name}.Read4(4 * i)"] = forms[f"args.{name}.Read4(i / 3, i % 3, 0)"] = want.reshape(6, 4)
        _compare_forms(rig, forms, **args)


@check("selectors/tensor_layouts_write")
def _layouts_write(rig: Rig) -> None:
    values, before = rig.random(2, 3, 4), rig.random(4, 6, 8)
    names = ("aligned", "reversed", "transposed")
    args = {name: tensor(before, Access.WRITE, _layouts(before)[name][0], values.shape) for name in names}
    code = "\n".join(f"args.{name}.Write4(args.src.Read4(4 * i), i / 3, i % 3, 0);" for name in names)
    rig.run(per_index(6, code, src=tensor(values), **args))
    for name, argument in args.items():
        want = before.copy()
        _layouts(want)[name][1][...] = values
        assert_close(rig.result(argument), want, 0, name=f"the storage behind the {name} view")


@check("selectors/tensor_write_and_update")
def _writes(rig: Rig) -> None:
    values = _values(rig, np.dtype(np.float32), 5, 4)
    ints, state = output(5, 4, dtype=np.int32), tensor(values[:, 0].copy(), Access.READ_WRITE)
    ints.compute_type = "float"
    code = """
        args.ints.Write4(args.src.Read4(4 * i), 4 * i);
        args.state.Write(args.state.Read(i) * args.factor + float(args.shift), i);
    """
    rig.run(per_index(5, code, src=tensor(values), ints=ints, state=state, factor=-0.5, shift=3))
    assert_close(rig.result(ints), values.astype(np.int32), name="floats stored as ints")
    assert_close(rig.result(state), values[:, 0] * np.float32(-0.5) + 3, 0, name="a tensor updated in place")


@check("selectors/tensor_halves")
def _halves(rig: Rig) -> None:
    halves = _values(rig, np.dtype(np.float16), 3, 8)
    values = halves.astype(np.float32)
    values[0, :2], halves[0, :2] = (1e6, -1e6), (65504, -65504)
    stored, packed = output(3, 8, dtype=np.float16), output(2, 3, 4, dtype=np.uint32)
    code = """
        args.stored.Write4(args.floats.Read4(8 * i), 8 * i);
        args.stored.Write4(args.floats.Read4(8 * i + 4), 8 * i + 4);
        args.packed.Write4(args.floats.ReadHalf8(8 * i), 0, i, 0);
        args.packed.Write4(args.halves.ReadHalf8(8 * i), 1, i, 0);
    """
    rig.run(per_index(3, code, floats=tensor(values), halves=tensor(halves), stored=stored, packed=packed))
    assert_close(rig.result(stored), halves, 0, name="floats stored as halves")
    assert_close(rig.result(packed).view(np.float16), np.stack([halves, halves]), 0, name="ReadHalf8")
