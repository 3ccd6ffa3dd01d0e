"""The gradient of a small embedding table, whose atomic adds all land on the same few rows."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from toolkit.passes.builtin.embeddings import Lookup, learned_embeddings
from toolkit.passes.builtin.scaling import wide
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import value

_MAX_ROWS = 64  # the work grows with the number of rows


@graph_pass(stage="pre_grad")
def embedding_gradient(graph: Graph) -> int:
    """The gradient of a table of up to 64 rows is a masked sum for each row, with no atomics."""
    count = 0
    for node, call in learned_embeddings(graph):
        if value(call.weight).size(0) <= _MAX_ROWS:
            replace(node, small_embedding, call.input, call.weight, call.padding_idx)
            count += 1
    return count


def small_embedding(indices: Tensor, table: Tensor, padding: int | None) -> Tensor:
    return _Lookup.apply(indices, table, padding)


class _Lookup(Lookup):
    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        rows = torch.arange(ctx.rows, device=gradient.device)[:, None, None]
        is_own = (ctx.saved_tensors[0].reshape(-1, 1) == rows) & (rows != ctx.padding)
        terms = torch.where(is_own, gradient.reshape(-1, gradient.size(-1)), 0)
        return None, terms.sum(1, dtype=wide(gradient.dtype)).to(gradient.dtype), None
