"""A depthwise convolution in inference, between batch norms and activations that each cost a trip through memory."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from toolkit.passes.builtin.convolutions import convolution
from toolkit.passes.builtin.depthwise_convolution import kernels_fit
from toolkit.passes.builtin.fold_batch_norm import scale_and_shift
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import arguments, calls, is_undisturbed, number, value

ACTIVATIONS = ("relu", "relu6", "hardswish", "silu")


class _Norm(NamedTuple):
    """A batch norm, and the activation after it if there is one."""

    nodes: tuple[Node, ...] = ()
    statistics: tuple[Any, ...] | None = None
    activation: int = 0


@graph_pass(stage="pre_grad")
def fused_depthwise(graph: Graph) -> int:
    """In inference, one kernel runs a depthwise convolution with the batch norm and activation on either side of it."""
    return sum(_fuse(node) for node, _ in calls(graph, "conv2d"))


def _fuse(node: Node) -> bool:
    call, dtype = convolution(node), value(node).dtype
    if call is None or not kernels_fit(call, dtype):
        return False
    before, after = _norm_before(call.input), _norm_after(node)
    parts = [*before.nodes, node, *after.nodes]
    x = arguments(parts[0], "batch_norm", "conv2d").input  # type: ignore[union-attr]
    if len(parts) == 1 or any(value(each).requires_grad or value(each).dtype != dtype for each in (x, *parts)):
        return False
    if not is_undisturbed(parts):
        return False
    if after.activation:  # it may work in place, and `replace` takes no such node
        parts[-1].replace_all_uses_with(parts[-2])
        node.graph.erase_node(parts.pop())
    settings = call.stride[0], [*call.padding], before[1:], after[1:]
    replace(parts[-1], normed_depthwise, x, call.weight, call.bias, *settings)
    for part in reversed(parts):
        node.graph.erase_node(part)
    return True


def _activation(node: Node) -> int:
    if (call := arguments(node, "hardtanh")) and (number(call.min_val), number(call.max_val)) == (0, 6):
        return 1 + ACTIVATIONS.index("relu6")
    return next((kind for kind, name in enumerate(ACTIVATIONS, 1) if arguments(node, name)), 0)


def _statistics(node: Node) -> tuple[Any, ...] | None:
    call = arguments(node, "batch_norm")
    if call is None or call.training is not False or (eps := number(call.eps)) is None:
        return None
    return call.running_mean, call.running_var, call.weight, call.bias, eps


def _norm_before(node: Node) -> _Norm:
    kind = _activation(node)
    nodes = (node.all_input_nodes[0], node) if kind else (node,)
    statistics = _statistics(nodes[0])
    return _Norm(nodes, statistics, kind) if statistics and all(len(each.users) == 1 for each in nodes) else _Norm()


def _norm_after(node: Node) -> _Norm:
    norm = next(iter(node.users))
    if len(node.users) > 1 or not (statistics := _statistics(norm)):
        return _Norm()
    last = next(iter(norm.users), norm)
    kind = _activation(last) if len(norm.users) == 1 else 0
    return _Norm((norm, last) if kind else (norm,), statistics, kind)


def normed_depthwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: list[int],
    before: tuple[Any, int],
    after: tuple[Any, int],
) -> Tensor:
    """`before` and `after` are a norm's statistics, or None, and an activation."""
    from toolkit.passes.builtin.depthwise_launches import depthwise  # it needs Triton

    norm = None if before[0] is None else torch.stack(scale_and_shift(before[0], None, x.dtype))
    if after[0] is not None:
        scale, bias = scale_and_shift(after[0], bias, x.dtype)
        weight = weight * scale[:, None, None, None]
    return depthwise(x, weight, bias, stride, padding, norm=norm, BEFORE=before[1], AFTER=after[1])
