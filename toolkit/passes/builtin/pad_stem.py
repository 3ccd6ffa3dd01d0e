"""A network's first convolution, whose three channels are too few for tensor cores."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from toolkit.passes.builtin.convolutions import convolution
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import calls, value


@graph_pass(stage="pre_grad")
def pad_stem(graph: Graph) -> int:
    """A convolution over less than 16 bytes of input channels gets channels of zeros, up to 16 bytes."""
    count = 0
    for node, _ in calls(graph, "conv2d"):
        call, dtype = convolution(node), value(node).dtype
        if call is None or call.groups != 1 or dtype == torch.float64 or value(call.weight).shape[2:] == (1, 1):
            continue
        if (extra := 16 // dtype.itemsize - value(call.weight).size(1)) > 0:
            settings = call.stride, call.padding, call.dilation
            replace(node, padded_convolution, call.input, call.weight, call.bias, int(extra), dtype, *settings)
            count += 1
    return count


def padded_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, extra: int, dtype: torch.dtype, *rest: Any
) -> Tensor:
    x, weight = (F.pad(each.to(dtype), (0, 0, 0, 0, 0, extra)) for each in (x, weight))
    with torch.autocast(x.device.type, enabled=False):
        return F.conv2d(x, weight, None if bias is None else bias.to(dtype), *rest)
