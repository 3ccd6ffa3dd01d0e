"""What the passes on an embedding's gradient share."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from toolkit.passes.reading import calls, value


def learned_embeddings(graph: Graph) -> Iterator[tuple[Node, SimpleNamespace]]:
    """The lookups whose table gets a plain, dense gradient."""
    for node, call in calls(graph, "embedding"):
        if node.target is not F.embedding or call.max_norm is not None or call.sparse or call.scale_grad_by_freq:
            continue
        if value(node).requires_grad:
            yield node, call


class Lookup(torch.autograd.Function):
    """A subclass gives the backward pass. There `ctx.padding` is the row that gets no gradient, or -1."""

    @staticmethod
    def forward(ctx: Any, indices: Tensor, table: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.rows, ctx.padding = table.size(0), -1 if padding is None else padding % table.size(0)
        return F.embedding(indices, table)
