"""Random numbers from a counter. Each is a function of the op's seed and its own position, so none is stored."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from toolkit.lowering import tracing
from toolkit.lowering.asm_call import AsmCall
from toolkit.lowering.dtypes import Strength
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.tensors import as_index, as_shape, compute, elementwise, load
from toolkit.lowering.values import FUNCTIONS, Value, as_value, constant, convert, node, number_of, primitive

_POSITION_BITS = 48  # of the counter. The bits above them count a definition's draws, 64 bits at a time
_FACTORS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_ROUND = (
    f"mul.wide.u32 p, a, {_FACTORS[0]:#x}; mul.wide.u32 q, c, {_FACTORS[1]:#x}; "
    "xor.b32 s, b, k; xor.b32 t, d, l; mov.b64 {b, a}, q; mov.b64 {d, c}, p; xor.b32 a, a, s; xor.b32 c, c, t; "
    f"add.u32 k, k, {_KEY_STEPS[0]:#x}; add.u32 l, l, {_KEY_STEPS[1]:#x}; "
)
# Of `tl.randint4x`, Triton makes two multiplications for each product, and passes the words through shared memory.
PHILOX_PTX = AsmCall(
    "{ .reg .b32 a, b, c, d, k, l, s, t; .reg .b64 p, q; "
    "mov.b64 {k, l}, $4; mov.b64 {a, b}, $5; mov.b32 c, 0; mov.b32 d, 0; "
    + 10 * _ROUND
    + "mov.b32 $0, a; mov.b32 $1, b; mov.b32 $2, c; mov.b32 $3, d; }",
    "=r,=r,=r,=r,l,l",
    (torch.int64,) * 2,
    (torch.uint32,) * 4,
    pack=1,
    is_pure=True,
)


def philox(seed: Any, counter: Any, number: Callable[[int], Any] = int, shift: Any = operator.rshift) -> list[Any]:
    """The four 32-bit words of Philox-4x32-10, as `tl.randint4x` gives them, in arithmetic that never overflows int64.

    It takes tensors, or Inductor's values if `number` makes a constant of that kind and `shift` is its `>>`.
    """
    low, width = number(2**32 - 1), number(32)

    def product(word: Any, factor: int) -> tuple[Any, Any]:
        short = word * number(factor - 2**32)
        return (shift(short, width) + word) & low, short & low

    words = [counter & low, shift(counter, width) & low, counter & number(0), counter & number(0)]
    keys = [seed & low, shift(seed, width) & low]
    for _ in range(10):
        (high0, low0), (high2, low2) = map(product, words[::2], _FACTORS)
        words = [high2 ^ words[1] ^ keys[0], low2, high0 ^ words[3] ^ keys[1], low0]
        keys = [(key + number(step)) & low for key, step in zip(keys, _KEY_STEPS, strict=True)]
    return words


def bits(width: int = 32) -> Value:
    """16 or 32 random bits in an int64, which are new for each index of the element functions that are running.

    Two neighbours share a counter and take 64 bits each, so a thread that holds both runs the generator once.
    """
    draws = tracing.draws()
    block, start = divmod(draws.take(width), 64)
    position = functools.reduce(lambda at, axis: at * axis.data + Value(axis), tracing.open_axes(), as_value(0))
    seed = constant(0, torch.int64) if draws.seed is None else as_index(load(draws.seed, []))
    counter = position // 2 + (block << _POSITION_BITS) if block else position // 2
    words = node("philox", [seed, counter], torch.int64, None, Strength.TENSOR)
    even, odd = (node("item", [words], torch.int64, k + start // 32, Strength.TENSOR) for k in (0, 2))
    word = FUNCTIONS["where"](position % 2 == 0, even, odd)
    return word if width == 32 else word >> 16 if start % 32 else word & 0xFFFF


def _shaped(shape: Any, draw: Callable[[], Value]) -> Any:
    return draw() if shape is None else compute(as_shape(shape, "The shape of random numbers"), lambda *index: draw())


def _uniform() -> Value:
    return convert(convert(bits() >> 8, torch.int32), torch.float32) * 2.0**-24


def rand(shape: Any = None) -> Any:
    """A float32 from [0, 1), new for each element that is being computed. With `shape`, a tensor of them.

    >>> ops.where(ops.rand() < p, 0, x / (1 - p))
    """
    return _shaped(shape, _uniform)


def randn(shape: Any = None) -> Any:
    """A float32 from the standard normal distribution, as `ops.rand` draws it.

    >>> x + sigma * ops.randn()
    """

    def box_muller() -> Value:
        radius = primitive("sqrt", -2 * primitive("log", 1 - _uniform()))
        return radius * primitive("cos", 2 * math.pi * _uniform())

    return _shaped(shape, box_muller)


def randint(low: Any, high: Any, shape: Any = None) -> Any:
    """An int64 from `low` up to but not including `high`, as `ops.rand` draws it.

    >>> table[ops.randint(0, table.shape[0])]
    """

    def draw(low: Any, high: Any) -> Value:
        low, high = as_index(low), as_index(high)
        if None not in (ends := (number_of(low), number_of(high))) and ends[0] >= ends[1]:
            raise DefinitionError(f"ops.randint has no integer from {ends[0]} up to {ends[1]}. Raise high.")
        return low + ((bits() << 31) ^ bits()) % (high - low if None in ends else ends[1] - ends[0])

    return _shaped(shape, lambda: elementwise(draw, [low, high]))
