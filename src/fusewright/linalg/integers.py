"""Products of bytes, summed exactly in 32 bits.

Each lane of a sum takes a group of products at once: of a word of the left row, and a word of its own column's weights.
The dtype in which the left side is stored selects the instruction.

| processor | left side | instruction | it takes |
| --- | --- | --- | --- |
| x86 with VNNI | uint8, stored 128 higher | `vpdpbusd` | any bytes |
| Arm with the dot product | int8 | `sdot` | any bytes |
| other x86 | int16 | `pmaddwd`, on weights widened as they load | any bytes |
| other x86 with AVX2 | uint8, stored 128 higher | `pmaddubsw` | weights of 7 bits |
| | int8 | `pmaddubsw` | unsigned weights, and a row whose pairs `rounding` has bounded |
| any other | int16 | plain multiplications | any bytes |

`pmaddubsw` is up to twice as fast as `pmaddwd`, but adds each pair of products in 16 bits. Hence its conditions.
"""

import torch
from torch import Tensor

from fusewright.core.staging.llvm import llvm_intrinsic, mangled
from fusewright.core.staging.pointers import Pointer
from fusewright.core.staging.values import Staged, constant, llvm_type
from fusewright.core.target import TARGET

_FEATURES = TARGET.features.split(",")
_HAS_VNNI = "+avx512vnni" in _FEATURES or ("+avxvnni" in _FEATURES and TARGET.isa == "avx2")
_PMADDWD = {16: "x86.sse2.pmadd.wd", 32: "x86.avx2.pmadd.wd", 64: "x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {32: "x86.avx2.pmadd.ub.sw", 64: "x86.avx512.pmaddubs.w.512"}

LARGEST_PAIR = 2**15 - 1
ADDS_PAIRS = TARGET.isa in ("avx2", "avx512") and not _HAS_VNNI
FOR_ANY_BYTES = torch.uint8 if _HAS_VNNI else torch.int8 if "+dotprod" in _FEATURES else torch.int16
SPARE_REGISTERS = 0 if FOR_ANY_BYTES.itemsize == 1 else 2  # for a product on its way to the sum, and a constant


def left_for(weight: Tensor) -> torch.dtype:
    """The fastest form in which any bytes can multiply this int8 weight."""
    largest = max(abs(int(end)) for end in weight.aminmax())
    return torch.uint8 if ADDS_PAIRS and 2 * 255 * largest <= LARGEST_PAIR else FOR_ANY_BYTES


def shift_of(left: torch.dtype) -> int:
    """What is added to a signed byte to store it."""
    return 0 if left.is_signed else 128


def group_of(left: torch.dtype) -> int:
    return 4 // left.itemsize


def word_of(left: torch.dtype) -> torch.dtype:
    """It holds a group of weights."""
    return torch.int32 if left.itemsize == 1 else torch.int16


def in_words(weight: Tensor, left: torch.dtype) -> Tensor:
    """The last axis of some bytes as words, padded with zeros. So whatever follows a left row adds nothing."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[-1] % group_of(left)))
    return padded.flatten().view(word_of(left)).view(*padded.shape[:-1], padded.shape[-1] // group_of(left))


def load_weights(words: Pointer, lanes: int) -> Staged:
    """One register, as `multiply_add` takes it."""
    if words.dtype == torch.int32:
        return words.load(lanes)
    return _as(words.view(torch.int8).load(2 * lanes).to(torch.int16), torch.int32)


def multiply_add(dtype: torch.dtype, weights: Staged, left: Staged, sums: Staged) -> Staged:
    """All are vectors of int32. Each lane of `left` is a group of `dtype`."""
    if _HAS_VNNI:
        return _instruction(f"x86.avx512.vpdpbusd.{8 * TARGET.vector_bytes}", sums, left, weights)
    if dtype.itemsize == 1 and ADDS_PAIRS:
        return add_widened(pair_sums(dtype, weights, left), sums)
    left, weights = _as(left, dtype), _as(weights, dtype)
    if dtype.itemsize == 1:
        return _instruction(f"aarch64.neon.sdot.{mangled(sums.value.type)}.v16i8", sums, left, weights)
    if TARGET.triple.startswith("x86"):
        return sums + _instruction(_PMADDWD[TARGET.vector_bytes], left, weights)
    products = left.to(torch.int32) * weights.to(torch.int32)
    return sums + products.shuffled(range(0, products.lanes, 2)) + products.shuffled(range(1, products.lanes, 2))


def int16_pair_sums(word: Pointer, words: Staged) -> Staged:
    """Each int32 holds two int16. In each lane, the sum of their products with those of one `word` in memory."""
    pairs = _as(words, torch.int16)
    if TARGET.triple.startswith("x86"):
        return _instruction(_PMADDWD[TARGET.vector_bytes], _as(word.load().spread(words.lanes), torch.int16), pairs)
    # Parted before they are widened, so that Arm takes `smlal`.
    first, second = (
        pairs.shuffled(range(half, pairs.lanes, 2)).to(torch.int32)
        * word.view(torch.int16)[half].spread(words.lanes).to(torch.int32)
        for half in (0, 1)
    )
    return first + second


def pair_sums(dtype: torch.dtype, weights: Staged, left: Staged) -> Staged:
    """Where the processor adds pairs: the first half of `multiply_add`, in int16."""
    unsigned_first = (weights, left) if dtype.is_signed else (left, weights)
    return _instruction(_PMADDUBSW[TARGET.vector_bytes], *(_as(x, dtype) for x in unsigned_first), result=torch.int16)


def add_widened(pairs: Staged, sums: Staged) -> Staged:
    ones = constant(sums.builder, 1, torch.int16, pairs.lanes)
    return sums + _instruction(_PMADDWD[TARGET.vector_bytes], pairs, ones)


def _instruction(name: str, *operands: Staged, result: torch.dtype = torch.int32) -> Staged:
    builder, lanes = operands[0].builder, TARGET.lanes(result)
    value = llvm_intrinsic(builder, name, llvm_type(result, lanes), *(x.value for x in operands))
    return Staged(builder, value, result, lanes)


def _as(vector: Staged, dtype: torch.dtype) -> Staged:
    """The same bits, in lanes of another size."""
    lanes = vector.lanes * vector.dtype.itemsize // dtype.itemsize
    return Staged(vector.builder, vector.builder.bitcast(vector.value, llvm_type(dtype, lanes)), dtype, lanes)
