"""Random numbers from a counter. Each is a function of the op's seed and its own position, so none is stored."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from toolkit.lowering import tracing
from toolkit.lowering.dtypes import Strength
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.tensors import as_index, as_shape, compute, elementwise, load
from toolkit.lowering.values import Value, as_value, constant, convert, node, number_of, primitive

_POSITION_BITS = 48  # of the counter. The bits above them number the draws of a definition, in fours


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
        (high0, low0), (high2, low2) = product(words[0], 0xD2511F53), product(words[2], 0xCD9E8D57)
        words = [high2 ^ words[1] ^ keys[0], low2, high0 ^ words[3] ^ keys[1], low0]
        keys = [(key + number(step)) & low for key, step in zip(keys, (0x9E3779B9, 0xBB67AE85), strict=True)]
    return words


def bits() -> Value:
    """32 random bits in an int64, which are new for each index of the element functions that are running."""
    draws = tracing.draws()
    block, word = divmod(draws.take(), 4)
    position = functools.reduce(lambda at, axis: at * axis.data + Value(axis), tracing.open_axes(), as_value(0))
    seed = constant(0, torch.int64) if draws.seed is None else as_index(load(draws.seed, []))
    counter = position + (block << _POSITION_BITS) if block else position
    return node("philox", [seed, counter], torch.int64, word, Strength.TENSOR)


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
