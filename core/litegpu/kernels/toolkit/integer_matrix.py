"""Quantised matrices, which stay as narrow on the device as the file has them. A kernel unpacks what it reads."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...codegen.functions import define_function
from ...codegen.kernel import Arguments
from ...codegen.selectors import literal
from ...descriptors import BufferDescriptor, DataType
from ...graph import Constant, Dequantized, recipe
from ...graph.values import dense, joined, reshaped
from ...tflite.packing import pack_numbers, unpack_numbers
from .context import Lowering
from .matrices import HALF_MAX, Eights, Weights
from .template import ceil_div

define_function("float field_of(int w, int at, int bits) { return float((w << (32 - bits - at)) >> (32 - bits)); }")
_ACROSS = ", ".join(f"field_of(words.{lane}, at, bits)" for lane in "xyzw")
_ALONG = ", ".join(f"field_of(word, at + {i} * bits, bits)" for i in range(4))
define_function(f"vec4 fields_across(ivec4 words, int at, int bits) {{ return vec4({_ACROSS}); }}")
define_function(f"vec4 fields_along(int word, int at, int bits) {{ return vec4({_ALONG}); }}")
define_function("""
    uvec4 pack_small_half8(vec4 a, vec4 b) {
      return uvec4(pack_half2(a.x, a.y), pack_half2(a.z, a.w), pack_half2(b.x, b.y), pack_half2(b.z, b.w));
    }""")
# Converting an int is slow. A field in a word's low half goes where it lies into a float whose unit is its lowest bit.
define_function("""
    float low_field(int w, int at, int bits) {
      int origin = ((150 - at) << 23) | (1 << (at + bits - 1));
      return intBitsToFloat((w & (((1 << bits) - 1) << at)) ^ origin) - intBitsToFloat(origin);
    }""")
define_function("""
    float finite_half(int bits) {
      float normal = intBitsToFloat(((bits & 32767) << 13) + (112 << 23));
      float size = (bits & 31744) == 0 ? float(bits & 1023) * 5.96046448e-8f : normal;
      return (bits & 32768) == 0 ? size : -size;
    }""")
_LOW = ", ".join(f"low_field(words.{lane}, at, bits)" for lane in "xyzw")
define_function(f"vec4 low_fields(ivec4 words, int at, int bits) {{ return vec4({_LOW}); }}")
define_function("ivec4 shifted_down(ivec4 v, int by) { return ivec4(v.x >> by, v.y >> by, v.z >> by, v.w >> by); }")


class IntegerMatrix(Weights):
    """A word holds 4, 8 or 16 signed values of one column, and the words of four columns are one load.

    Scales and zero points are tables with a row for each block of the depth.
    """

    def __init__(self, ctx: Lowering, value: Dequantized) -> None:
        super().__init__(value.shape)
        assert value.scale is not None
        self._bits, self._each = value.bits, 32 // value.bits
        self._words_deep = ceil_div(self.depth, self._each)
        self._words = _as_words(value.stored.transpose((0, 2, 1)), value.bits, self._words_deep)
        ctx.check_size(self._words.nbytes)
        self.args = {"weights": BufferDescriptor(self._words)}
        # Unsigned values are moved down by half their range.
        self._offset = float(2 ** (self._bits - 1) if value.stored.dtype.kind == "u" else 0)
        self._tables = {"scales": value.scale, **({"zeros": value.zero} if value.zero else {})}
        for name, table in self._tables.items():
            if table.size > 1:
                halves = ctx.info.fp16_storage and (name == "zeros" or table.dtype == np.float16)
                lanes = 4 if table.shape[2] > 1 else 1
                self.args[name] = BufferDescriptor(
                    table.astype(np.float16 if halves else np.float32).pad_to(1, 1, lanes), lanes
                )
        # A scale that holds for the whole depth is applied once, to the sum.
        self._in_blocks = value.scale.shape[1] > 1
        self.column_scale = None if self._in_blocks else self._entries("scales", "0", "n")

    def _entries(self, name: str, k: str, n: str) -> str:
        """A table's entries for row `k` and the four columns around `n`."""
        table = self._tables[name]
        if table.size == 1:
            return f"vec4({literal(float(table.array().item()))})"
        if table.shape[2] == 1:
            return f"vec4(args.{name}.Read({self._table_row(name, k)}))"
        return f"args.{name}.Read({self._table_row(name, k)} * {self.columns4} + ({n} >> 2))"

    def _table_row(self, name: str, k: str) -> str:
        batches, blocks, _ = self._tables[name].shape
        block = f"int(uint(min({k}, {self.depth - 1})) / {self.depth // blocks}u)" if blocks > 1 else "0"
        batch = f"g / {self.batches // batches} * {blocks}" if batches > 1 else "0"
        return f"({batch} + {block})"

    def _entry(self, name: str, k: str, n: str) -> str:
        return f"lane_of({self._entries(name, k, n)}, {n} & 3)"

    def _shares_entries(self, rows: int) -> bool:
        return all(t.shape[1] == 1 or self.depth // t.shape[1] % rows == 0 for t in self._tables.values())

    def _real(self, fields: str, entries: Callable[[str], str], scaled: bool) -> str:
        """`entries` gives the code for the values of the table that it is asked for."""
        if "zeros" in self._tables:
            fields = f"({fields} - ({entries('zeros')} - {literal(self._offset)}))"
        elif self._offset:
            fields = f"({fields} + {literal(self._offset)})"
        return f"({fields} * {entries('scales')})" if scaled else fields

    def _row(self, k: str) -> str:
        """The row of words that holds row `k`."""
        return f"({self.g} * {self._words_deep} + ({k} >> {self._each.bit_length() - 1}))"

    def _at(self, k: str) -> str:
        return f"({k} & {self._each - 1}) * {self._bits}"

    def _across(self, words: str, at: str, k: str) -> str:
        fields = f"fields_across({words}, {at}, {self._bits})"
        return self._real(fields, lambda name: self._entries(name, k, "n"), self._in_blocks)

    def across(self, k: str) -> str:
        return self._across(f"args.weights.Read({self._row(k)} * {self.columns4} + n / 4)", self._at(k), k)

    def block(self) -> tuple[str, Arguments]:
        words = f"args.weights.Read({self._row('k')} * {self.columns4} + n / 4)"
        if self._each > 4:
            words = f"shifted_down({words}, {self._at('k')})"
        lines = [f"ivec4 words = {words};"]
        for i in range(4):
            k = "k" if self._shares_entries(4) else f"(k + {i})"
            lines.append(f"vec4 b{i} = {self._across('words', str(i * self._bits), k)};")
        return "\n".join(lines), self.args

    def times_vector(self) -> tuple[int, str, Arguments]:
        if not self._shares_entries(self._each):
            return super().times_vector()
        lines = [
            f"ivec4 words = args.weights.Read({self._row('k')} * {self.columns4} + n / 4);",
            "vec4 part = vec4(0.0f);",
        ]
        for i in range(self._each):
            if i * self._bits == 16:
                lines.append("words = shifted_down(words, 16);")
            fields = f"low_fields(words, {i * self._bits % 16}, {self._bits})"
            real = self._real(fields, lambda name: self._entries(name, "k", "n"), scaled=False)
            lines.append(f"part += left[{i // 4}].{'xyzw'[i % 4]} * {real};")
        lines.append(f"sum += part * {self._entries('scales', 'k', 'n')};" if self._in_blocks else "sum += part;")
        return self._each, "\n".join(lines), self.args

    def _word(self, k: str, n: str) -> str:
        return f"args.weights.Read({self._row(k)} * {self.columns4 * 4} + {n})"

    def _by_words(self) -> Arguments:
        return {**self.args, "weights": BufferDescriptor(self._words, 1)}

    def along(self, k: str, n: str) -> tuple[str, Arguments]:
        rows = [k] if self._shares_entries(4) else [f"({k} + {i})" for i in range(4)]

        def entries(name: str) -> str:
            return f"vec4({', '.join(self._entry(name, row, n) for row in rows)})"

        fields = f"fields_along({self._word(k, n)}, {self._at(k)}, {self._bits})"
        return self._real(fields, entries, scaled=True), self._by_words()

    def eights(self) -> Eights | None:
        too_large = self._in_blocks and not 2**self._bits * self._tables["scales"].peak <= HALF_MAX
        if too_large or not self._shares_entries(8):
            return None
        # All stays as it was loaded until it goes to shared memory, so that nothing waits for it before.
        k, args = "(k8 * 8)", self._by_words()
        if self._each == 4:
            second, words = self._word(f"min({k} + 4, {self.depth - 1})", "n"), ["int(b.x)", "int(b.y)"]
        else:
            shift = " >> int(b.y & 16u)" if self._each > 8 else ""
            second, words = f"{self._at(k)} + (n & 1)", [f"int(b.x){shift}"] * 2
        fetched, carried = [self._word(k, "n"), second], {}
        for name, lane in (("scales", "z"), ("zeros", "w")):
            table = self._tables.get(name) if self._in_blocks or name == "zeros" else None
            stored = self.args[name].value if table and table.shape[2] > 1 else None  # type: ignore[union-attr]
            if stored and stored.dtype == np.float16 and self._each > 4:
                args[name] = BufferDescriptor(stored, 1, read_as=DataType.INT32)
                fetched.append(f"args.{name}.Read({self._table_row(name, k)} * {2 * self.columns4} + (n >> 1))")
                carried[name] = f"finite_half(int(b.{lane}) >> (int(b.y & 1u) * 16))"
            else:
                fetched.append(f"floatBitsToInt({self._entry(name, k, 'n')})" if table else "0")
                carried[name] = f"intBitsToFloat(int(b.{lane}))"
        real = []
        for side, word in enumerate(words):
            places = [(4 * side + i) * self._bits % 32 for i in range(4)]
            lanes = ", ".join(f"low_field(({word}) >> {at & 16}, {at & 15}, {self._bits})" for at in places)
            real.append(self._real(f"vec4({lanes})", carried.__getitem__, self._in_blocks))
        fetch = ", ".join(f"uint({each})" for each in fetched)
        return Eights(f"uvec4({fetch})", f"pack_small_half8({', '.join(real)})", args, True, 1 + self._in_blocks)


def _as_words(rows: Constant, bits: int, words_deep: int) -> Constant:
    """`rows` has the depth innermost, as files mostly do; then the file's bytes need no unpacking."""
    batches, columns, depth = rows.shape
    shape, raw = (batches, columns, words_deep), _file_bytes(rows) if depth * bits == 32 * words_deep else None
    if raw is None:
        whole = rows.pad([(0, 0), (0, 0), (0, words_deep * 32 // bits - depth)])
        raw = Constant(packed_fields, (whole.size * bits // 8,), np.uint8, whole, bits)
    flip = sum(1 << place for place in range(bits - 1, 32, bits)) if rows.dtype.kind == "u" else 0
    return Constant(signed_words, shape, np.int32, raw, shape, flip).transpose((0, 2, 1)).pad_to(1, 1, 4)


def _file_bytes(values: Constant) -> Constant | None:
    """What the values were unpacked from, if they are still in that order."""
    flat = values.reshape((values.size,))
    source = flat.args[0] if flat.function is reshaped else flat
    if source.function is joined and source.args[0] == 0:
        first, *others = parts = [raw for part in source.args[1:] if (raw := _file_bytes(part))] or [flat]
        return first.join(others, 0) if len(parts) == len(source.args) - 1 else None
    return flat.args[0] if flat.function is unpack_numbers else None


@recipe
def packed_fields(values: np.ndarray, bits: int) -> np.ndarray:
    return dense(values).reshape(-1).view(np.uint8) if bits == 8 else pack_numbers(dense(values), bits)


@recipe
def signed_words(raw: np.ndarray, shape: tuple[int, ...], flip: int) -> np.ndarray:
    words = raw.view(np.uint32).reshape(shape)
    return (words ^ np.uint32(flip) if flip else words).view(np.int32)
