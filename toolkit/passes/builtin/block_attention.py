"""Attention in Triton, for PyTorch's fused kernels do more work than is needed under a mask, a bias or dropout."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.overrides import wrap_torch_function

from toolkit.passes.builtin import masks
from toolkit.passes.builtin.attention_calls import has_few_queries, kernels_take, mask_of, without_repeated_heads
from toolkit.passes.builtin.attention_masks import bias_behind
from toolkit.passes.builtin.fused_attention import PRODUCTS, attention, written_attention
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import insert, modes_at, replace
from toolkit.passes.reading import arguments, calls, is_undisturbed, number, value

_WIDEST = 128


@graph_pass(stage="pre_grad")
def block_attention(graph: Graph) -> int:
    """Attention runs in Triton kernels, which skip each block that this call's mask hides."""
    count = sum(_replace_fused(node, call) for node, call in calls(graph, "scaled_dot_product_attention"))
    return count + sum(_replace_written(node) for node, _ in calls(graph, *PRODUCTS))


def _replace_fused(node: Node, call: SimpleNamespace) -> bool:
    dropout, scale, dtype = number(call.dropout_p), number(call.scale), value(node).dtype
    if dropout is None or (call.scale is None) != (scale is None) or not isinstance(call.is_causal, bool):
        return False
    if not _fits(value(call.query), value(call.key), value(call.value), dtype, dropout, scale):
        return False
    mask, is_causal = mask_of(call, node)
    if mask is not None and is_causal:
        return False
    # Only autocast rounds a wider bias.
    if mask is not None and value(mask).dtype not in (torch.bool, dtype) and not _has_autocast(node):
        return False
    tensors = call.query, *without_repeated_heads(call, node), mask and _smallest_form(mask, node)
    replace(node, masked_attention, *tensors, dtype, dropout_p=dropout, is_causal=is_causal, scale=scale)
    return True


def _smallest_form(mask: Node, at: Node) -> Node:
    """`where(condition, bias, hidden)` repeats the bias along each axis that the condition was expanded on."""
    if bias := bias_behind(mask, at):
        return bias
    where = arguments(mask, "where")
    if where is None or not hasattr(where, "other") or not is_undisturbed([mask, at]):
        return mask
    is_expanded = any(isinstance(stride, int) and stride == 0 for stride in value(where.condition).stride())
    return insert(at, _unexpanded_where, where.condition, where.input, where.other) if is_expanded else mask


def _unexpanded_where(condition: Tensor, chosen: Any, other: Any) -> Tensor:
    return torch.where(masks.without_repeats(condition), chosen, other)


def _has_autocast(node: Node) -> bool:
    with modes_at(node):
        return torch.is_autocast_enabled("cuda")


def _replace_written(node: Node) -> bool:
    if (found := written_attention(node)) is None:
        return False
    (*operands, bias), options = found
    query, key, values = (fake if fake.ndim == 4 else fake[None] for fake in map(value, operands))
    (scale, cap), dropout = options["scaling"], options["dropout_p"]
    if cap is not None:
        return False
    if not _fits(query, key.mT if options["keys_last"] else key, values, options["dtype"], dropout, scale):
        return False
    replace(node, written_in_blocks, *operands, bias, **options)
    return True


def written_in_blocks(*args: Any, **kwargs: Any) -> Tensor:
    """FX cannot write a function out as an argument of a node."""
    return attention(*args, **kwargs, attend=attend_in_blocks)


def _fits(query: Tensor, key: Tensor, values: Tensor, dtype: torch.dtype, dropout: float, scale: float | None) -> bool:
    is_usual = 0 <= dropout < 1 and (scale is None or scale > 0)
    return is_usual and kernels_take(query, key, values, dtype, _WIDEST) and not has_few_queries(query)


@wrap_torch_function(lambda *args, **kwargs: args[:3])
def attend_in_blocks(*args: Any, **kwargs: Any) -> Tensor:
    """It takes the arguments of `scaled_dot_product_attention`. A `TorchFunctionMode` sees it as one call."""
    from toolkit.passes.builtin.attention_launches import attention_in_blocks  # it needs Triton

    return attention_in_blocks(*args, **kwargs)


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dtype: torch.dtype, **options: Any
) -> Tensor:
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if mask is not None and mask.is_floating_point():
        mask = (mask if mask.requires_grad else masks.without_repeats(mask)).to(dtype)
        query, mask, is_empty = masks.settle_hidden_rows(query, mask, masks.rounding_limit(dtype), if_empty=0.0)
        mask = torch.where(is_empty, -math.inf, mask)
    return attend_in_blocks(query, key, value, mask, **options)
