"""Batch norm with its running statistics, which scales and shifts each channel by a constant."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from toolkit.passes.builtin.convolutions import convolution
from toolkit.passes.builtin.scaling import wide
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import calls, is_undisturbed, is_used_once, number, value


@graph_pass(stage="pre_grad")
def fold_batch_norm(graph: Graph) -> int:
    """In inference, batch norm goes into the weights of the convolution before it, anew in each call."""
    count = 0
    for node, norm in calls(graph, "batch_norm"):
        call, eps, result = convolution(norm.input), number(norm.eps), value(node)
        if call is None or eps is None or norm.training is not False or result.requires_grad:
            continue
        # Scaled weights could leave the narrow range of float16.
        if result.dtype != torch.float16 and is_used_once(norm.input) and is_undisturbed([norm.input, node]):
            statistics = norm.running_mean, norm.running_var, norm.weight, norm.bias, eps
            settings = call.stride, call.padding, call.dilation, call.groups
            replace(node, folded_convolution, call.input, call.weight, call.bias, statistics, result.dtype, *settings)
            count += 1
    return count


def scale_and_shift(statistics: tuple[Any, ...], bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Of adding a bias and then normalising, in float32 or wider."""
    mean, variance, gain, shift, eps = statistics
    scale = (variance.to(wide(dtype)) + eps).rsqrt() * (1 if gain is None else gain)
    return scale, ((0 if bias is None else bias) - mean.to(wide(dtype))) * scale + (0 if shift is None else shift)


def folded_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, statistics: tuple[Any, ...], dtype: torch.dtype, *settings: Any
) -> Tensor:
    scale, shift = scale_and_shift(statistics, bias, dtype)
    with torch.autocast(x.device.type, enabled=False):
        result = F.conv2d(x.to(dtype), (weight * scale[:, None, None, None]).to(dtype), None, *settings)
    return (result + shift[:, None, None]).to(dtype)
