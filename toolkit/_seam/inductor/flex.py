"""Flex attention from inside a graph that Dynamo has captured already, where its public function cannot be traced."""

from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention import flex_attention as flex

_BLOCK = 128


def soft_capped_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, scale: float, cap: float
) -> Tensor:
    """Attention on `tanh(scores * scale) * cap + bias`. The bias has four axes, and may be broadcast."""
    is_broadcast = [] if bias is None else [isinstance(size, int) and size == 1 for size in bias.shape]
    buffers = () if bias is None else (bias[tuple(0 if each else slice(None) for each in is_broadcast)],)

    def modified(score: Tensor, *rest: Tensor) -> Tensor:
        score = torch.tanh(score) * cap
        if not buffers:
            return score
        return score + rest[4][tuple(index for index, each in zip(rest, is_broadcast, strict=False) if not each)]

    blocks = _causal_blocks(query, key) if is_causal else flex._create_empty_block_mask(query, key)
    options = flex._apply_kernel_options(query, key, value, False, None)
    with TransformGetItemToIndex():
        call = query, key, value, modified, blocks.as_tuple(), scale, options, buffers, ()
        return torch.ops.higher_order.flex_attention(*call)[0]


def _causal_blocks(query: Tensor, key: Tensor) -> flex.BlockMask:
    """Blocks below the diagonal need no mask, and those above it are skipped."""
    lengths = query.size(2), key.size(2)
    rows, columns = (torch.arange((n + _BLOCK - 1) // _BLOCK, device=query.device, dtype=torch.int32) for n in lengths)
    count = columns.size(0)
    diagonal = (rows < count).int(), (rows[:, None] + columns) % count
    below = rows.clamp(max=count), columns.repeat(rows.size(0), 1)
    arguments: list[Any] = [each[None, None] for each in (*diagonal, *below)]
    arguments += [_BLOCK, lambda b, h, row, column: row >= column, lengths]
    return flex.BlockMask.from_kv_blocks(*arguments)
