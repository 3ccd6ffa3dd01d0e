"""What both attention passes need to know of masks, and to do with them."""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Node

from toolkit.passes.builtin.formulas import formula_of, position
from toolkit.passes.constants import constant
from toolkit.passes.reading import value

# A bias at or below this hides its key. That is exact for as long as scores stay below 1e7.
HIDDEN = -1e8
Pattern = Literal["full", "causal"] | None


def pattern_of(mask: Node, at: Node, rows: Any, columns: Any, hides: bool = False) -> Pattern:
    """Whether a mask lets each query see all keys, or those up to its own position, in every call.

    A float mask is a bias. A bool mask is True where a key is seen, or with `hides`, where it is not.
    """
    if (data := constant(mask, at)) is None:
        return _pattern_for_all_sizes(mask, at, hides)
    with torch.device("cpu"):
        data = without_repeats(data)
        if data.dtype == torch.bool:
            seen = ~data if hides else data
        elif not ((seen := data == 0) | (data.double() <= HIDDEN)).all():
            return None
        if seen.all():
            return "full"
        if isinstance(rows, int) and isinstance(columns, int):
            return "causal" if (seen == torch.ones(rows, columns, dtype=torch.bool).tril()).all() else None
    return None


def _pattern_for_all_sizes(mask: Node, at: Node, hides: bool) -> Pattern:
    """From an element on or below the diagonal and one above it, wherever those are."""
    outer, start, distance = [position() for _ in range(value(mask).ndim)], position(), position()
    try:
        formula = formula_of(mask, at)
        below, above = formula([*outer, start + distance, start]), formula([*outer, start, start + distance + 1])
    except LookupError:
        return None
    if value(mask).dtype == torch.bool:
        is_seen, is_hidden = (lambda x: x == int(not hides)), (lambda x: x == int(hides))
    else:
        is_seen, is_hidden = (lambda x: x.is_zero), (lambda x: x.is_comparable and x <= HIDDEN)
    if not is_seen(below):
        return None
    return "full" if is_seen(above) else "causal" if is_hidden(above) else None


def without_repeats(tensor: Tensor) -> Tensor:
    """Each axis that was expanded, with size 1 again."""
    return tensor[tuple(slice(1) if isinstance(s, int) and s == 0 else slice(None) for s in tensor.stride())]


def for_fused_kernels(mask: Tensor, keys: Any) -> Tensor:
    """The mask with four axes, and with its keys side by side in memory."""
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask.expand(-1, -1, -1, keys).clone(memory_format=torch.contiguous_format)


def settle_hidden_rows(query: Tensor, bias: Tensor, limit: float, if_empty: float) -> tuple[Tensor, Tensor, Tensor]:
    """A query and bias on which every kernel agrees with the written-out maths, and the rows that are all -inf.

    Where a whole row of the bias lies at or below `limit`, its sum with the scores rounds them away, and the row
    attends evenly. Fused kernels overflow on such a row, so it gets a query and a bias of zero. The query of a row
    that is all -inf is multiplied by `if_empty`.
    """
    top = bias.detach().amax(-1, keepdim=True)
    is_empty, is_hidden = top == -math.inf, top <= limit
    # Softmax ignores a shift. This one leaves the least to lose when a wider bias takes the query's dtype.
    shift = top if bias.itemsize > query.itemsize else torch.where(is_hidden, top, 0)
    factor = torch.where(is_empty, if_empty, torch.where(is_hidden, 0.0, 1.0)).to(query.dtype)
    return query * factor, torch.where(is_empty, 0, bias - shift).to(query.dtype), is_empty


def rounding_limit(dtype: torch.dtype) -> float:
    """The bias whose sum with a score, in the arithmetic of this dtype, no longer depends on the score."""
    return -1e17 if dtype == torch.float64 else HIDDEN
