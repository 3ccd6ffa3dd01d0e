"""The input gradient of a depthwise convolution, for which cuDNN has slower kernels than for the forward pass."""

import operator

import torch
from torch import Tensor
from torch.fx import Graph

from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import calls, value


@graph_pass(stage="post_grad")
def convolution_input_gradient(graph: Graph) -> int:
    """At stride 1, the input gradient of a depthwise convolution is a forward convolution with the kernel flipped."""
    count = 0
    for node, call in calls(graph, "convolution_backward"):
        shape = value(call.weight).shape
        if len(shape) != 4 or call.transposed or not all(isinstance(size, int) for size in shape):
            continue
        if call.groups == 1 or shape[:2] != (call.groups, 1) or any(stride != 1 for stride in call.stride):
            continue
        dilation, padding = ([each[0], each[-1]] for each in (call.dilation, call.padding))
        if not all(isinstance(each, int) for each in (*dilation, *padding)):
            continue
        padding = [step * (size - 1) - own for step, size, own in zip(dilation, shape[2:], padding, strict=True)]
        results = [user for user in node.users if user.target is operator.getitem and user.args[1] == 0 and user.users]
        if min(padding) < 0 or not results:
            continue
        for result in results:
            replace(result, flipped_convolution, call.grad_output, call.weight, padding, dilation)
            graph.erase_node(result)
        node.update_arg(len(node.args) - 1, [False, *call.output_mask[1:]])
        count += 1
    return count


def flipped_convolution(gradient: Tensor, weight: Tensor, padding: list[int], dilation: list[int]) -> Tensor:
    return torch.conv2d(gradient, weight.flip(2, 3), None, 1, padding, dilation, weight.size(0))
