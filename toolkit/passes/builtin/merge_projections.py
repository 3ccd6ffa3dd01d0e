"""Linear layers that read the same input, such as those for queries, keys and values."""

from collections import defaultdict
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from toolkit.passes.builtin.pad_matmuls import has_few_rows
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import insert, replace
from toolkit.passes.reading import arguments, calls, is_undisturbed, value


@graph_pass(stage="pre_grad")
def merge_projections(graph: Graph) -> int:
    """Linear layers that share an input become one matmul. Their weights are joined anew in each call."""
    groups: dict[object, list[tuple[Node, SimpleNamespace]]] = defaultdict(list)
    for node, call in calls(graph, "linear"):
        parameters = [call.weight] if call.bias is None else [call.weight, call.bias]
        if not all(each.op == "placeholder" for each in parameters) or value(call.weight).ndim != 2:
            continue
        if has_few_rows(value(call.input)):
            continue
        if call.bias is None or value(call.bias).shape == value(call.weight).shape[:1]:
            # A frozen weight is kept apart from one that learns, or its gradient would be computed too.
            groups[call.input, *((value(each).dtype, value(each).requires_grad) for each in parameters)].append(
                (node, call)
            )
    return sum(_merge(*zip(*group, strict=True)) for group in groups.values() if len(group) > 1)


def _merge(nodes: tuple[Node, ...], found: tuple[SimpleNamespace, ...]) -> bool:
    # A layer whose result no gradient reaches would get a gradient of zeros, where it had none.
    if not is_undisturbed(nodes) or (any(value(node).requires_grad for node in nodes) and not _always_meet(nodes)):
        return False
    weights, biases = [call.weight for call in found], [call.bias for call in found]
    x = arguments(nodes[0], "linear").input  # type: ignore[union-attr]  # an earlier merge may have replaced it
    joined, start = insert(nodes[0], joined_linear, x, weights, biases, value(nodes[0]).dtype), 0
    for node in nodes:
        width = int(value(node).size(-1))
        replace(node, torch.narrow, joined, -1, start, width)
        start += width
    return True


def _always_meet(nodes: tuple[Node, ...]) -> bool:
    """Whether the same outputs of the graph send their gradients to each of these nodes, and some do."""
    reached: list[set[Node]] = []
    for node in nodes:
        seen, waiting = {node}, [node]
        while waiting:
            new = [user for user in waiting.pop().users if user not in seen and _has_gradient(value(user))]
            seen.update(new)
            waiting += new
        reached.append({each for each in seen if any(user.op == "output" for user in each.users)})
    return all(each and each == reached[0] for each in reached)


def _has_gradient(fake: object) -> bool:
    return any(getattr(each, "requires_grad", False) for each in (fake if isinstance(fake, (tuple, list)) else [fake]))


def joined_linear(x: Tensor, weights: list[Tensor], biases: list[Tensor], dtype: torch.dtype) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        bias = None if biases[0] is None else torch.cat([each.to(dtype) for each in biases])
        return F.linear(x.to(dtype), torch.cat([each.to(dtype) for each in weights]), bias)
