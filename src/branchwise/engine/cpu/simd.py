"""Vector instructions for Numba's kernels, where its compiler would not find them by itself.

An index is a tuple into a contiguous array, and nothing checks its bounds. Numba has no bfloat16,
so an array of int16 stands for one. All that knows of LLVM is in this file.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_ON = (config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(",")
HAS_AVX512, HAS_AVX2, HAS_AMX = ("+" + name in _ON for name in ("avx512bw", "avx2", "amx-int8"))
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in _ON
LANES = 16 if HAS_AVX512 else 8  # of 32 bits

_INT, _FLOAT = ir.IntType(32), ir.FloatType()


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{lanes} x {dtype}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


FLOATS = Vector(types.float32)


def _call(builder: Any, name: str, returned: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returned, [one.type for one in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Of the element that the first two arguments name."""
    (kind, index), array = signature.args[:2], arguments[0]
    places = zip(cgutils.unpack_tuple(builder, arguments[1]), index, strict=True)
    indices = [context.cast(builder, place, own, types.intp) for place, own in places]
    view = context.make_array(kind)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, kind, view, indices)


def _integers(numbers: Sequence[int]) -> Any:
    return ir.VectorType(_INT, len(numbers))([*numbers])


def _splat(builder: Any, number: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(number.type, 1)(None), number, _INT(0))
    return builder.shuffle_vector(one, one, _integers([0] * lanes))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """A vector with the number in each lane."""
    return Vector(number)(number), lambda _, builder, __, given: _splat(builder, given[0], LANES)


@intrinsic(prefer_literal=True)
def registers(_: Any, like: Any, count: Any) -> Any:
    """Room for so many vectors. They stay in registers if all loops over them are unrolled."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(like), count.literal_value)

    return types.CPointer(like)(like, count), emit


@intrinsic
def item(_: Any, array: Any, index: Any) -> Any:
    """One element. Numba's own indexing would first test whether the index is negative."""

    def emit(context: Any, builder: Any, *given: Any) -> Any:
        return builder.load(_address(context, builder, *given))

    return array.dtype(array, index), emit


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, *given: Any) -> Any:
        kind = context.get_value_type(vector).as_pointer()
        return builder.load(builder.bitcast(_address(context, builder, *given), kind), align=1)

    return vector(array, index, lanes), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        address = _address(context, builder, signature, given)
        builder.store(given[2], builder.bitcast(address, given[2].type.as_pointer()), align=1)

    return types.none(array, index, vector), emit


@intrinsic
def load_pairs(_: Any, array: Any, index: Any, most: Any) -> Any:
    """The even and the odd ones of 2 * LANES floats. Those beyond `most` pairs are zeros."""
    is_half = array.dtype == types.int16
    words = ir.VectorType(_INT, LANES if is_half else 2 * LANES)

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        address = builder.bitcast(_address(context, builder, signature, given), words.as_pointer())
        pairs = _integers([lane * LANES // words.count for lane in range(words.count)])
        limit = _splat(builder, builder.trunc(given[2], _INT), words.count)
        masked = address, _INT(1), builder.icmp_signed("<", pairs, limit), words(None)
        found = _call(builder, f"llvm.masked.load.v{words.count}i32.p0", words, *masked)
        if is_half:  # bfloat16 is the upper half of a float
            both = builder.shl(found, words(16)), builder.and_(found, words(-1 << 16))
        else:
            halves = (_integers(range(first, 2 * LANES, 2)) for first in (0, 1))
            both = (*(builder.shuffle_vector(found, found, half) for half in halves),)
        floats = [builder.bitcast(one, ir.VectorType(_FLOAT, LANES)) for one in both]
        return context.make_tuple(builder, signature.return_type, floats)

    return types.UniTuple(FLOATS, 2)(array, index, types.intp), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching an element into the second-level cache. It may lie beyond the array."""

    def emit(context: Any, builder: Any, *given: Any) -> None:
        address = builder.bitcast(_address(context, builder, *given), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))

    return types.none(array, index), emit


@intrinsic
def widened(_: Any, number: Any) -> Any:
    """A float32, also from the int16 that stands for a bfloat16."""

    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        if number != types.int16:
            return given[0]
        return builder.bitcast(builder.shl(builder.zext(given[0], _INT), _INT(16)), _FLOAT)

    return types.float32(number), emit


@intrinsic
def larger(_: Any, first: Any, second: Any) -> Any:
    """Of two floats. A loop with Numba's own `max` is not vectorised."""

    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        return _call(builder, "llvm.maxnum.f32", _FLOAT, *given)

    return types.float32(types.float32, types.float32), emit


@intrinsic
def add_product(_: Any, sums: Any, left: Any, right: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        name = f"llvm.fmuladd.v{LANES}f32"
        return _call(builder, name, given[0].type, given[1], given[2], given[0])

    return FLOATS(FLOATS, FLOATS, FLOATS), emit


@intrinsic
def add_byte_products(_: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each lane the products of its four bytes. It needs AVX2.

    Without VNNI two products are summed in 16 bits, so the signed bytes may use only 7 bits.
    """

    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        words = given[0].type
        if HAS_VNNI:
            return _call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", words, *given)
        name = "llvm.x86.avx512.{}.512" if HAS_AVX512 else "llvm.x86.avx2.{}"
        first, second = ("pmaddubs.w", "pmaddw.d") if HAS_AVX512 else ("pmadd.ub.sw", "pmadd.wd")
        halves, octets = (ir.VectorType(ir.IntType(n), 32 * LANES // n) for n in (16, 8))
        factors = (builder.bitcast(one, octets) for one in given[1:])
        pairs = _call(builder, name.format(first), halves, *factors)
        return builder.add(given[0], _call(builder, name.format(second), words, pairs, halves(1)))

    return sums(sums, unsigned, signed), emit


@intrinsic
def scaled(_: Any, integers: Any, factor: Any, factors: Any) -> Any:
    """Floats: the integers times one factor for all lanes and one for each."""

    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        floats = builder.sitofp(given[0], given[2].type)
        return builder.fmul(builder.fmul(floats, _splat(builder, given[1], LANES)), given[2])

    return FLOATS(integers, types.float32, FLOATS), emit


@intrinsic
def four_totals(_: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """A vector of the four vectors' sums, for little more work than one sum takes."""

    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        def folded(left: Any, right: Any, places: list[int], distance: int) -> Any:
            both = (_integers([place + shift for place in places]) for shift in (0, distance))
            return builder.fadd(*(builder.shuffle_vector(left, right, one) for one in both))

        # Neighbours are added within each 128 bits, where shuffling is cheapest.
        places = [at + own for at in range(0, LANES, 4) for own in (0, 2, LANES, LANES + 2)]
        left, right = (folded(given[at], given[at + 1], places, 1) for at in (0, 2))
        sums = folded(left, right, places, 1)
        while (half := sums.type.count // 2) >= 4:
            sums = folded(sums, sums, [*range(half)], half)
        return sums

    return Vector(types.float32, 4)(FLOATS, FLOATS, FLOATS, FLOATS), emit


@intrinsic
def hadamard(_: Any, vector: Any) -> Any:
    """The Walsh-Hadamard transform, not normalised."""

    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        (floats,), lanes = given, range(vector.lanes)
        for bit in (1 << power for power in range(vector.lanes.bit_length() - 1)):
            partners = builder.shuffle_vector(floats, floats, _integers([n ^ bit for n in lanes]))
            signs = floats.type([-1.0 if lane & bit else 1.0 for lane in lanes])
            name = f"llvm.fmuladd.v{vector.lanes}f32"
            floats = _call(builder, name, floats.type, floats, signs, partners)
        return floats

    return vector(vector), emit
