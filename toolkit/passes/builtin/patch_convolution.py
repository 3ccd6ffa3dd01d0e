"""A convolution whose windows tile the image, as at the start of a vision transformer."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from toolkit.passes.builtin.convolutions import convolution
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import calls, is_same_shape, value


@graph_pass(stage="pre_grad")
def patch_convolution(graph: Graph) -> int:
    """A convolution whose stride is its kernel's size becomes a matmul over patches."""
    count = 0
    for node, _ in calls(graph, "conv2d"):
        call = convolution(node)
        if call is None or (call.groups, call.padding, call.dilation) != (1, (0, 0), (1, 1)) or call.stride == (1, 1):
            continue
        if is_same_shape(value(call.weight).shape[2:], call.stride):
            replace(node, matmul_of_patches, call.input, call.weight, call.bias, call.stride, value(node).dtype)
            count += 1
    return count


def matmul_of_patches(
    x: Tensor, weight: Tensor, bias: Tensor | None, size: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    (height, width), (batch, channels) = size, x.shape[:2]
    rows, columns = x.size(2) // height, x.size(3) // width
    x = x[:, :, : rows * height, : columns * width].to(dtype).reshape(batch, channels, rows, height, columns, width)
    patches, filters = x.permute(0, 2, 4, 3, 5, 1).flatten(3), weight.to(dtype).permute(0, 2, 3, 1).flatten(1)
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(patches, filters, None if bias is None else bias.to(dtype)).permute(0, 3, 1, 2)
