"""PyTorch's type promotion, and the wider type in which a narrow float is computed."""

from collections.abc import Iterable
from enum import IntEnum

import torch

from toolkit.lowering.errors import DefinitionError

HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
E8M0, E2M1_PAIR = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
# Neither Triton nor C++ has these floats, so every form holds their bytes.
CODES = (E8M0, E2M1_PAIR)
# PyTorch has no arithmetic on these. They can be moved, cast, bitcast and given to inline assembly.
STORAGE_ONLY = (torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2, *CODES)
SUPPORTED = (torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64, *STORAGE_ONLY)
# The methods of a tensor that are short for `to(dtype)`.
CAST_METHODS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
CAST_METHODS |= {"int": torch.int32, "long": torch.int64, "bool": torch.bool}


class Strength(IntEnum):
    """An operand's priority in promotion. A weaker one counts only if it is of a higher category."""

    NUMBER = 0
    ZERO_DIM = 1
    TENSOR = 2


def name(dtype: torch.dtype) -> str:
    """'float32'."""
    return str(dtype).removeprefix("torch.")


def category(dtype: torch.dtype) -> int:
    """0 for bool, 1 for integers, 2 for floats."""
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def stored(dtype: torch.dtype) -> torch.dtype:
    """The type in which a value of `dtype` is loaded and stored."""
    return torch.uint8 if dtype in CODES else dtype


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that carries a value of `dtype` between the loads and the store."""
    dtype = stored(dtype)
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def checked(dtype: object, what: str) -> torch.dtype:
    """`dtype`, if the language has it."""
    if not isinstance(dtype, torch.dtype) or dtype not in SUPPORTED:
        raise DefinitionError(f"{what} is {dtype!r:.40}. It must be one of torch's {', '.join(map(name, SUPPORTED))}.")
    return dtype


def promote(operands: Iterable[tuple[torch.dtype, Strength]]) -> torch.dtype:
    """What `torch.result_type` gives. Among Python numbers alone, a float stays float64."""
    tiers: dict[Strength, torch.dtype] = {}
    for dtype, strength in operands:
        tiers[strength] = _pair(tiers.get(strength, dtype), dtype)
    result, *weaker = sorted(tiers.items(), reverse=True)
    dtype = result[1]
    for strength, other in weaker:
        if category(other) > category(dtype):
            dtype = torch.get_default_dtype() if strength == Strength.NUMBER and other.is_floating_point else other
    return dtype


def _pair(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    if a != b and (a in STORAGE_ONLY or b in STORAGE_ONLY):
        raise DefinitionError(f"PyTorch cannot promote {name(a)} with {name(b)}. Convert one with ops.cast.")
    return a if a == b else torch.promote_types(a, b)


def limits(dtype: torch.dtype) -> tuple[int, int]:
    """The smallest and largest value of an integer type or bool."""
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def convert(number: float, dtype: torch.dtype) -> float:
    """A Python number as a constant of `dtype`. Integers wrap, as they do in PyTorch's arithmetic."""
    if dtype == torch.bool:
        return bool(number)
    if dtype.is_floating_point:
        overflows = dtype != torch.float64 and abs(number) >= 2.0**128 - 2.0**103
        return number * float("inf") if overflows else float(number)
    low, high = limits(dtype)
    return (int(number) - low) % (high - low + 1) + low
