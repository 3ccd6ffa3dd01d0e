"""Element-wise inline PTX on CPU tensors: a parser, and the GPU's semantics in NumPy."""

import math
import re
from collections.abc import Sequence

import numpy as np
import torch

from toolkit.emulator.ptx import (  # noqa: F401  (each enters its instructions in the table)
    approximations,
    arithmetic,
    bits,
    comparisons,
    conversions,
    integers,
)
from toolkit.emulator.ptx.binding import Element, execute
from toolkit.emulator.ptx.syntax import PtxError, Tokens

__all__ = ["PtxError", "approximate_instructions", "evaluate"]

_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def _element(dtype: torch.dtype) -> Element:
    if not isinstance(dtype, torch.dtype) or dtype.is_complex:
        raise PtxError(f"Inline PTX cannot take or give {dtype!r:.40}. Use a real torch dtype.")
    width = 1 if dtype == torch.bool else 8 * dtype.itemsize
    return Element(str(dtype).removeprefix("torch."), width, dtype.is_floating_point)


def evaluate(
    asm: str,
    constraints: str,
    inputs: Sequence[torch.Tensor],
    out_dtypes: Sequence[torch.dtype] | torch.dtype,
    pack: int = 1,
    *,
    skew: float = 0.0,
) -> tuple[torch.Tensor, ...]:
    """What `tl.inline_asm_elementwise` gives on a GPU. The inputs broadcast, and the outputs are contiguous.

    An approximate instruction gives its true value, rounded. `skew=1` or `-1` moves that up or down by the whole error
    that the PTX manual allows.

    >>> (y,) = evaluate("add.rz.f32 $0, $1, $2;", "=f,f,f", [a, b], [torch.float32])
    """
    if not isinstance(asm, str) or not isinstance(constraints, str) or type(pack) is not int:
        raise PtxError("The asm and its constraints must be strings, and pack an int.")
    if not all(isinstance(tensor, torch.Tensor) and tensor.device.type == "cpu" for tensor in inputs):
        raise PtxError("The PTX evaluator takes CPU tensors. Wrap numbers in torch.tensor, and call .cpu() on others.")
    dtypes = tuple(out_dtypes) if isinstance(out_dtypes, Sequence) else (out_dtypes,)
    try:
        shape = np.broadcast_shapes(*(tuple(tensor.shape) for tensor in inputs))
    except ValueError:
        shapes = " and ".join(str(tuple(tensor.shape)) for tensor in inputs)
        raise PtxError(f"The inputs of the PTX do not broadcast: their shapes are {shapes}.") from None
    arrays = []
    for tensor in inputs:
        element = _element(tensor.dtype)
        raw = tensor.detach().resolve_neg().view(_UNSIGNED[tensor.itemsize]).numpy()
        arrays.append((np.broadcast_to(raw, shape).ravel(), element))
    results = execute(asm, constraints, arrays, [_element(dtype) for dtype in dtypes], pack, math.prod(shape), skew)
    return tuple(torch.from_numpy(a.reshape(shape)).view(dtype) for a, dtype in zip(results, dtypes, strict=True))


def approximate_instructions(asm: str) -> tuple[str, ...]:
    """The instructions in `asm` whose exact bits only a GPU knows, such as `("tanh.approx.f32",)`."""
    words = (token.text for token in Tokens(asm).items if token.kind == "word")
    return tuple(dict.fromkeys(word for word in words if re.search(r"\.(approx|full)\b", word)))
