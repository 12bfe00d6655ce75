"""SIMD vectors of sixteen numbers, for Numba kernels. A lane is an int32 unless `convert` gives it another type.

Numba does not vectorise transposes or three-byte pixels by itself. These operations are plain LLVM vector code, which
compiles to whatever SIMD the processor has, with the same results on all.

Each `@intrinsic` is given the Numba types of its arguments, and returns a signature and a function that emits the code.
A kernel calls it with the values, and without `typing`.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from shardforge.jit import address, subroutine

LANES = 16
_CACHE_LINE = 64
PixelFormat = tuple[bool, int, tuple[np.float32, ...], tuple[np.float32, ...], bool]
"""How `store_pixels` writes: (as_float, plane, gain, offset, streams)."""
INTERLEAVED_BYTES: PixelFormat = (False, 0, (np.float32(1),) * 3, (np.float32(0),) * 3, False)
"""RGB uint8 [H,W,3]."""

_Values = Sequence[ir.Value]
_Intrinsic = tuple[Signature, Callable[..., ir.Value | None]]
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_INTS, _BYTES, _FLOATS = (ir.VectorType(element, LANES) for element in (_I32, _I8, ir.FloatType()))


class Lanes(Protocol):
    """Annotates such a vector in a kernel. These are all its operators. A plain number can only stand on the right."""

    def __add__(self, other: "Lanes | float") -> "Lanes": ...
    def __sub__(self, other: "Lanes | float") -> "Lanes": ...
    def __mul__(self, other: "Lanes | float") -> "Lanes": ...
    def __truediv__(self, other: "Lanes | float") -> "Lanes": ...
    def __rshift__(self, other: "Lanes | float") -> "Lanes": ...
    def __lshift__(self, other: "Lanes | float") -> "Lanes": ...
    def __and__(self, other: "Lanes | float") -> "Lanes": ...
    def __or__(self, other: "Lanes | float") -> "Lanes": ...
    def __xor__(self, other: "Lanes | float") -> "Lanes": ...
    def __lt__(self, other: "Lanes | float") -> "Lanes": ...
    def __ge__(self, other: "Lanes | float") -> "Lanes": ...


Channels = tuple[Lanes, Lanes, Lanes]
"""One vector for each channel of sixteen pixels."""


class _LanesType(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element, self.is_float = element, isinstance(element, types.Float)
        super().__init__(name=f"Lanes({element})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, lanes_type: _LanesType) -> None:
        super().__init__(manager, lanes_type, ir.VectorType(manager.lookup(lanes_type.element).get_value_type(), LANES))


_lanes, _flags = _LanesType(types.int32), _LanesType(types.boolean)


@subroutine
def aligned_ints(count: int) -> np.ndarray:
    """Like `np.empty` for int32, but aligned to a cache line of 64 bytes. Numba aligns to only 32."""
    memory = np.empty(count + LANES, np.int32)
    start = -np.int64(memory.ctypes.data) % (4 * LANES) // 4
    return memory[start : start + count]


def _shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, picks: Iterable[int]) -> ir.Value:
    picks = list(picks)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(picks)), picks))


def _transposed(builder: ir.IRBuilder, vectors: _Values) -> list[ir.Value]:
    """Transpose each square of n×n lanes in n vectors."""
    rows, bit = list(vectors), 1
    while bit < len(rows):  # Each round swaps one bit of the row number with that bit of the column number.
        low = [lane + LANES - bit if lane & bit else lane for lane in range(LANES)]
        for row in range(len(rows)):
            if not row & bit:
                pair = rows[row], rows[row + bit]
                rows[row] = _shuffle(builder, *pair, low)
                rows[row + bit] = _shuffle(builder, *pair, (pick + bit for pick in low))
        bit *= 2
    return rows


def _broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, _I32(0))
    return _shuffle(builder, single, single, [0] * LANES)


def _operands(
    context: BaseContext, builder: ir.IRBuilder, kinds: Sequence[types.Type], values: _Values
) -> list[ir.Value]:
    """A single number goes into every lane, as the type of the first operand."""
    return [
        value if kind == kinds[0] else _broadcast(builder, context.cast(builder, value, kind, kinds[0].element))
        for kind, value in zip(kinds, values)
    ]


@intrinsic
def splat(typing: Context, value: types.Type) -> _Intrinsic:
    """One number in every lane. A float keeps its type."""
    element = value if isinstance(value, types.Float) else types.int32
    return _LanesType(element)(element), lambda context, builder, signature, args: _broadcast(builder, args[0])


@intrinsic
def lane_numbers(typing: Context) -> _Intrinsic:
    """0, 1, … 15."""
    return _lanes(), lambda *_: ir.Constant(_INTS, list(range(LANES)))


def _define(operators: tuple[Callable[..., object], ...], instruction: str) -> None:
    """Give vectors these operators, as one LLVM instruction. An `overload` would compile again for each constant."""
    compares = not instruction[0].isalpha()

    def result_type(left: types.Type, right: types.Type) -> _LanesType | None:
        return (_flags if compares else left) if isinstance(left, _LanesType) else None

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        operands, is_float = _operands(context, builder, signature.args, args), signature.args[0].is_float
        if compares:
            return (builder.fcmp_ordered if is_float else builder.icmp_signed)(instruction, *operands)
        return getattr(builder, "f" * is_float + instruction)(*operands)

    for each in operators:
        type_callable(each)(lambda context: result_type)
        lower_builtin(each, _LanesType, types.Any)(generate)


_define((operator.add, operator.iadd), "add")
_define((operator.sub,), "sub")
_define((operator.mul,), "mul")
_define((operator.truediv,), "div")
_define((operator.rshift,), "ashr")
_define((operator.lshift,), "shl")
_define((operator.and_,), "and_")
_define((operator.or_, operator.ior), "or_")
_define((operator.xor,), "xor")
_define((operator.lt,), "<")
_define((operator.ge,), ">=")


@intrinsic
def where(typing: Context, flags: types.Type, chosen: types.Type, other: types.Type) -> _Intrinsic:
    """As `np.where`. `other` may be one number."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        return builder.select(args[0], *_operands(context, builder, signature.args[1:], args[1:]))

    return chosen(_flags, chosen, other), generate


@intrinsic
def clamp(typing: Context, values: types.Type, lowest: types.Type, highest: types.Type) -> _Intrinsic:
    """Limit each lane to a range. NaN becomes `lowest`."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        value, *bounds = _operands(context, builder, signature.args, args)
        compare = builder.fcmp_ordered if values.is_float else builder.icmp_signed
        for comparison, bound in zip("><", bounds):
            value = builder.select(compare(comparison, value, bound), value, bound)
        return value

    return values(values, lowest, highest), generate


@intrinsic
def convert(typing: Context, values: types.Type, element: types.Type) -> _Intrinsic:
    """Give the lanes another type, such as `np.float32`. Floats that become integers must fit."""
    result = _LanesType(element.instance_type)

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        cast = builder.fptosi if values.is_float else builder.sitofp
        if values.is_float and result.is_float:
            cast = builder.fpext if result.element > values.element else builder.fptrunc
        return cast(args[0], context.get_value_type(result))

    return result(values, element), generate


@intrinsic
def gather(typing: Context, array: types.Type, indices: types.Type) -> _Intrinsic:
    """For each lane, the four bytes of a uint8 array from that index."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        words = ir.Constant(_INTS, None)
        for lane in map(_I32, range(LANES)):
            index = builder.zext(builder.extract_element(args[1], lane), _I64)
            word = builder.load(address(context, builder, array, args[0], index, _I32, 4), align=1)
            words = builder.insert_element(words, word, lane)
        return words

    return _lanes(array, _lanes), generate


def _wide_gather(count: int) -> Callable[..., tuple[Lanes, ...]]:
    @intrinsic
    def gather_words(typing: Context, array: types.Type, indices: types.Type) -> _Intrinsic:
        """As `gather` for each of several words in a row, at about the cost of one. The array may be of words."""
        result = types.UniTuple(_lanes, count)

        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
            kind, places = ir.VectorType(_I32, count), (builder.extract_element(args[1], _I32(n)) for n in range(LANES))
            span = 32 * count // array.dtype.bitwidth
            parts = [
                builder.load(address(context, builder, array, args[0], builder.zext(at, _I64), kind, span), align=1)
                for at in places
            ]
            while len(parts) > count:  # Neighbouring lanes go to different vectors, in which they have the same place.
                pairs = [(parts[n], parts[n + count]) for n in range(len(parts)) if not n & count]
                parts = [_shuffle(builder, *pair, range(2 * pair[0].type.count)) for pair in pairs]
            return context.make_tuple(builder, result, _transposed(builder, parts))

        return result(array, _lanes), generate

    return gather_words


gather_two_words, gather_four_words = _wide_gather(2), _wide_gather(4)


@intrinsic
def all_zero(typing: Context, values: types.Type) -> _Intrinsic:
    """Whether every lane is zero."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        compare = builder.fcmp_unordered if values.is_float else builder.icmp_signed
        flags = builder.bitcast(compare("!=", args[0], ir.Constant(args[0].type, None)), ir.IntType(LANES))
        return builder.icmp_signed("==", flags, flags.type(0))

    return types.boolean(values), generate


@intrinsic
def reverse(typing: Context, values: types.Type) -> _Intrinsic:
    """The lanes from last to first."""
    return _lanes(_lanes), lambda context, builder, _, args: _shuffle(builder, args[0], args[0], range(LANES)[::-1])


@intrinsic
def move_up(typing: Context, values: types.Type, places: types.Type) -> _Intrinsic:
    """Move the lanes up by 0 to 16 places. Those that become free are zero."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        both = _shuffle(builder, ir.Constant(_INTS, None), args[0], range(2 * LANES))
        memory = builder.bitcast(cgutils.alloca_once_value(builder, both), _I32.as_pointer())
        first = builder.gep(memory, [builder.sub(_I64(LANES), args[1])])
        return builder.load(builder.bitcast(first, _INTS.as_pointer()), align=4)

    return _lanes(_lanes, types.intp), generate


def _stored_as(context: BaseContext, array: types.Array) -> ir.VectorType:
    return ir.VectorType(context.get_data_type(array.dtype), LANES)


@intrinsic
def load(typing: Context, array: types.Type, index: types.Type) -> _Intrinsic:
    """Sixteen elements of an array, from a flat index. Narrow integers are widened."""
    is_float = isinstance(array.dtype, types.Float)

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        values = builder.load(
            address(context, builder, array, args[0], args[1], _stored_as(context, array), LANES), align=1
        )
        return values if is_float else (builder.sext if array.dtype.signed else builder.zext)(values, _INTS)

    return (_LanesType(array.dtype) if is_float else _lanes)(array, types.intp), generate


@intrinsic
def load_packed(typing: Context, array: types.Type, index: types.Type) -> _Intrinsic:
    """Thirty-two int16 from a flat index, two to a lane."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        return builder.load(address(context, builder, array, args[0], args[1], _INTS, 2 * LANES), align=1)

    return _lanes(array, types.intp), generate


@intrinsic
def store(typing: Context, array: types.Type, index: types.Type, values: types.Type) -> _Intrinsic:
    """The reverse of `load`. A narrower array takes each lane's low bits."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> None:
        stored = _stored_as(context, array)
        vector = args[2] if values.is_float else builder.trunc(args[2], stored)
        builder.store(vector, address(context, builder, array, args[0], args[1], stored, LANES), 1)

    return types.void(array, types.intp, values), generate


def _pair_store(stored: ir.VectorType) -> Callable[..., None]:
    @intrinsic
    def store_pairs(
        typing: Context, array: types.Type, index: types.Type, first: types.Type, second: types.Type
    ) -> _Intrinsic:
        """Write to bytes from a flat index: for each lane, that of `first` and then that of `second`."""

        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> None:
            picks = (lane + side for lane in range(LANES) for side in (0, LANES))
            pairs = _shuffle(builder, builder.trunc(args[2], stored), builder.trunc(args[3], stored), picks)
            size = 2 * LANES * stored.element.width // 8
            builder.store(pairs, address(context, builder, array, args[0], args[1], pairs.type, size), 1)

        return types.void(array, types.intp, _lanes, _lanes), generate

    return store_pairs


store_byte_pairs, store_word_pairs = _pair_store(_BYTES), _pair_store(_INTS)


@intrinsic
def transpose(typing: Context, source: types.Type, start: types.Type, target: types.Type, at: types.Type) -> _Intrinsic:
    """Write the transpose of the 16×16 int32 from a flat index to another, which may be the same."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> None:
        def row_of(kind: types.Array, array: ir.Value, index: ir.Value, row: int) -> ir.Value:
            return address(context, builder, kind, array, builder.add(index, _I64(row * LANES)), _INTS, LANES)

        rows = [builder.load(row_of(source, args[0], args[1], row), align=4) for row in range(LANES)]
        for row, vector in enumerate(_transposed(builder, rows)):
            builder.store(vector, row_of(target, args[2], args[3], row), align=4)

    return types.void(source, types.intp, target, types.intp), generate


@intrinsic
def load_pixels(typing: Context, array: types.Type, index: types.Type, count: types.Type) -> _Intrinsic:
    """Read min(count, 16) RGB pixels from a flat byte index, one to a lane with red in the low byte."""
    packed = ir.VectorType(_I8, 3 * LANES)

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        partial = builder.icmp_signed("<", args[2], _I64(LANES))
        size = builder.mul(builder.select(partial, args[2], _I64(LANES)), _I64(3))
        source = address(context, builder, array, args[0], args[1], packed, size)
        spare = cgutils.alloca_once(builder, packed)
        with builder.if_then(partial, likely=False):
            cgutils.raw_memcpy(builder, spare, source, size, 1)
        data = builder.load(builder.select(partial, spare, source), align=1)
        picks = (3 * lane + min(byte, 2) for lane in range(LANES) for byte in range(4))
        return builder.bitcast(_shuffle(builder, data, data, picks), _INTS)

    return _lanes(array, types.intp, types.intp), generate


def _store_some(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    array: ir.Value,
    index: ir.Value,
    vector: ir.Value,
    count: ir.Value,
    streams: ir.Value,
) -> None:
    """Store the part of `vector` that belongs to its first min(count, 16) pixels."""
    partial = builder.icmp_signed("<", count, _I64(LANES))
    is_float = vector.type.element != _I8
    pixel_bytes = vector.type.count // LANES * (4 if is_float else 1)
    size = builder.mul(builder.select(partial, count, _I64(LANES)), _I64(pixel_bytes))
    target = address(context, builder, array_type, array, index, vector.type, size)
    spare = cgutils.alloca_once(builder, vector.type)
    is_aligned = cgutils.is_null(builder, builder.and_(builder.ptrtoint(target, _I64), _I64(_CACHE_LINE - 1)))
    bypasses_caches = (
        builder.and_(builder.and_(streams, is_aligned), builder.not_(partial)) if is_float else cgutils.false_bit
    )
    with builder.if_else(bypasses_caches) as (to_memory, to_cache):
        with to_memory:
            hint = builder.module.add_metadata([_I32(1)])
            builder.store(vector, target, align=_CACHE_LINE).set_metadata("nontemporal", hint)
        with to_cache:
            builder.store(vector, builder.select(partial, spare, target), align=1)
            with builder.if_then(partial, likely=False):
                cgutils.raw_memcpy(builder, target, spare, size, 1)


@intrinsic
def finish_stores(typing: Context) -> _Intrinsic:
    """Make the floats that `store_pixels` sent straight to memory visible to other threads."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def store_pixels(
    typing: Context, out: types.Type, pixel: types.Type, count: types.Type, channels: types.Type, form: types.Type
) -> _Intrinsic:
    """Write min(count, 16) pixels, given as (red, green, blue) lanes, into the bytes `out` at pixel number `pixel`.

    `form` is a `PixelFormat`. `plane` is the number of pixels in a channel, or 0 to interleave the channels. Floats are
    `value * gain[channel] + offset[channel]`. With `streams`, whole cache lines of them go straight to memory, and
    `finish_stores` must follow.
    """

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> None:
        as_float, plane, gain, offset, streams = cgutils.unpack_tuple(builder, args[4])
        colours = cgutils.unpack_tuple(builder, args[3])

        def write(vectors: list[ir.Value], item_size: int) -> None:
            def put(element: ir.Value, vector: ir.Value) -> None:
                _store_some(
                    context, builder, out, args[0], builder.mul(element, _I64(item_size)), vector, args[2], streams
                )

            with builder.if_else(builder.icmp_signed("==", plane, _I64(0))) as (interleaved, planar):
                with interleaved:
                    red_green = _shuffle(builder, vectors[0], vectors[1], range(2 * LANES))
                    blue = _shuffle(builder, vectors[2], vectors[2], range(2 * LANES))
                    picks = (channel * LANES + lane for lane in range(LANES) for channel in range(3))
                    put(builder.mul(args[1], _I64(3)), _shuffle(builder, red_green, blue, picks))
                with planar:
                    for channel, vector in enumerate(vectors):
                        put(builder.add(args[1], builder.mul(plane, _I64(channel))), vector)

        def scaled(channel: int) -> ir.Value:
            factor, shift = (_broadcast(builder, builder.extract_value(each, channel)) for each in (gain, offset))
            return builder.fadd(builder.fmul(builder.sitofp(colours[channel], _FLOATS), factor), shift)

        with builder.if_else(as_float) as (floats, integers):
            with floats:
                write([scaled(channel) for channel in range(3)], 4)
            with integers:
                write([builder.trunc(colour, _BYTES) for colour in colours], 1)

    return types.void(out, types.intp, types.intp, channels, form), generate
