"""Depthwise convolutions and their gradients, which cuDNN runs far below the copy rate."""

import operator
from types import SimpleNamespace

import torch
from torch.fx import Graph

from toolkit._seam.dynamo.fake_tensors import hint
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import insert, replace
from toolkit.passes.reading import calls, value


@graph_pass(stage="post_grad")
def depthwise_convolution(graph: Graph) -> int:
    """A depthwise convolution on a GPU becomes a Triton kernel, and so does each of its two gradients."""
    count = 0
    for node, call in calls(graph, "convolution", "convolution_backward"):
        if call.transposed or not kernels_fit(call, value(call.input).dtype):
            continue
        from toolkit.passes.builtin import depthwise_launches as launches  # it needs Triton

        settings = call.stride[0], [call.padding[0], call.padding[-1]]
        if not hasattr(call, "grad_output"):
            replace(node, launches.depthwise, call.input, call.weight, call.bias, *settings)
            count += 1
            continue
        gradient = insert(node, launches.channels_last, call.grad_output)
        for position, function in enumerate((launches.depthwise_input_gradient, launches.depthwise_weight_gradient)):
            for result in [user for user in node.users if user.target is operator.getitem and user.args[1] == position]:
                if result.users:
                    replace(result, function, gradient, call.input, call.weight, *settings)
                    count += 1
                graph.erase_node(result)
        node.update_arg(len(node.args) - 1, [False, False, call.output_mask[2]])
    return count


def kernels_fit(call: SimpleNamespace, dtype: torch.dtype) -> bool:
    x, shape = value(call.input), value(call.weight).shape
    if x.device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return False
    if len(shape) != 4 or not all(isinstance(n, int) for n in (*shape, *call.stride, *call.padding, *call.dilation)):
        return False
    if call.groups == 1 or shape[:2] != (call.groups, 1) or not all(hint(size) for size in x.shape):
        return False
    windows = zip(shape[2:], (call.padding[0], call.padding[-1]), strict=True)
    is_plain = {*call.stride} in ({1}, {2}) and {*call.dilation} == {1}
    return is_plain and all(3 <= size <= 7 and 0 <= padding < size for size, padding in windows)
