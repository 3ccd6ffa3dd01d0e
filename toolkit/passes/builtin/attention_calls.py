"""Reading a call of `scaled_dot_product_attention`, for the passes that bring kernels of their own."""

import operator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from toolkit._seam.dynamo.fake_tensors import hint
from toolkit.passes.builtin import masks
from toolkit.passes.reading import arguments, is_same_shape, is_undisturbed, value


def kernels_take(query: Tensor, key: Tensor, values: Tensor, dtype: torch.dtype, widest: int) -> bool:
    """Half precision on a GPU, with four axes of which only the heads of keys and values may be shared."""
    tensors = query, key, values
    if query.device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16) or any(t.ndim != 4 for t in tensors):
        return False
    if not all(hint(size) for each in tensors for size in each.shape) or not is_same_shape(key.shape, values.shape):
        return False
    if not is_same_shape(query.shape[::3], key.shape[::3]) or query.size(1) % key.size(1) != 0:
        return False
    # Offsets within one head have 32 bits.
    spans = [each.size(2) * each.stride(2) for each in tensors] + [query.size(2) * query.size(1) * query.size(3)]
    spans += [query.size(2) * key.size(2)]
    return 16 <= int(query.size(3)) <= widest and all(bool(span < 2**31) for span in spans)


def mask_of(call: SimpleNamespace, at: Node) -> tuple[Node | None, Any]:
    """The mask and `is_causal`, with no mask if it is a constant that they can do without."""
    if call.attn_mask is None or call.is_causal is not False:
        return call.attn_mask, call.is_causal
    pattern = masks.pattern_of(call.attn_mask, at, value(call.query).size(-2), value(call.key).size(-2))
    return None if pattern else call.attn_mask, pattern == "causal"


def has_few_queries(query: Tensor) -> bool:
    return statically_known_true(query.size(2) <= 8)


def without_repeated_heads(call: SimpleNamespace, at: Node) -> tuple[Node, Node]:
    """The keys and values from before `x[:, :, None].expand(...).reshape(...)` gave each head of queries a copy."""
    key, values = (_before_repeat(each, at) for each in (call.key, call.value))
    is_grouped = key and values and is_same_shape(value(key).shape, value(values).shape)
    return (key, values) if is_grouped else (call.key, call.value)  # type: ignore[return-value]


def _before_repeat(node: Node, at: Node) -> Node | None:
    merged = arguments(node, "reshape", "flatten")
    expanded = merged and arguments(merged.input, "expand")
    if not merged or not expanded or value(node).ndim != 4 or (source := _before_new_axis(expanded.input)) is None:
        return None
    (batch, heads, *rest), wide = value(source).shape, value(merged.input).shape
    if len(wide) != 5 or not is_same_shape([*wide[:2], *wide[3:]], value(source).shape):
        return None
    is_repeat = is_same_shape(value(node).shape, [batch, heads * wide[2], *rest])
    return source if is_repeat and is_undisturbed([expanded.input, merged.input, node, at]) else None


def _before_new_axis(node: Node) -> Any:
    """`x` of `x[:, :, None]` or `x.unsqueeze(2)`, if it has four axes."""
    if call := arguments(node, "unsqueeze"):
        return call.input if call.dim in (2, -3) and value(node).ndim == 5 else None
    if node.target is not operator.getitem or not isinstance(index := node.args[1], tuple):
        return None
    whole = slice(None)
    is_new_axis = index[:3] == (whole, whole, None) and all(each is ... or each == whole for each in index[3:])
    return node.args[0] if is_new_axis and value(node).ndim == 5 else None
