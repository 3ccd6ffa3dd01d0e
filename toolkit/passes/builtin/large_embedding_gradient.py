"""The gradient of a large embedding table in half precision, which Inductor sums in a whole table of float32."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from toolkit._seam.dynamo.fake_tensors import hint
from toolkit.passes.builtin.embeddings import Lookup, learned_embeddings
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import value

_ROWS_PER_INDEX = 2


@graph_pass(stage="pre_grad")
def large_embedding_gradient(graph: Graph) -> int:
    """A table with far more rows than indices sums its gradient in one float32 row for each index."""
    count = 0
    for node, call in learned_embeddings(graph):
        rows, indices = hint(value(call.weight).size(0)), hint(value(call.input).numel())
        if value(node).itemsize == 2 and indices and rows >= _ROWS_PER_INDEX * indices:
            replace(node, large_embedding, call.input, call.weight, call.padding_idx)
            count += 1
    return count


def large_embedding(indices: Tensor, table: Tensor, padding: int | None) -> Tensor:
    return _CompactLookup.apply(indices, table, padding)


class _CompactLookup(Lookup):
    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        indices, terms = ctx.saved_tensors[0].flatten().long(), gradient.reshape(-1, gradient.size(-1)).float()
        # A row's sum is kept at the last position that looks it up.
        positions = torch.arange(indices.size(0), device=indices.device, dtype=torch.int32)
        last = positions.new_full((ctx.rows,), -1).scatter_reduce(0, indices, positions, "amax")
        sums = torch.zeros_like(terms).index_put((last[indices],), terms, accumulate=True)
        is_used = (last >= 0) & (torch.arange(ctx.rows, device=indices.device) != ctx.padding)
        return None, torch.where(is_used[:, None], sums[last.clamp(min=0)], 0).to(gradient.dtype), None
