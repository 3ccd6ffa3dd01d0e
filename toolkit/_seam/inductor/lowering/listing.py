"""Running a lowering with no compilation around it, to print the loops that it makes."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V


def loops_of(
    inputs: Mapping[str, tuple[Sequence[int], torch.dtype]], lower: Callable[[dict[str, Any]], Any]
) -> list[str]:
    """The text of each buffer that `lower` computes from contiguous inputs of these shapes and dtypes."""
    empty = torch.fx.Graph()
    empty.output(())
    graph = GraphLowering(torch.fx.GraphModule(torch.nn.Module(), empty))
    with V.set_graph_handler(graph), config.patch(split_reductions=False):
        for name, (shape, dtype) in inputs.items():
            layout = ir.FixedLayout(torch.device("cpu"), dtype, [sympy.Integer(size) for size in shape])
            graph.graph_inputs[name] = ir.TensorBox.create(ir.InputBuffer(name=name, layout=layout))
        for output in lower(dict(graph.graph_inputs)):
            output.realize()
        for buffer in graph.buffers:
            buffer.decide_layout()
        return [_text(buffer) for buffer in graph.buffers]


def _text(buffer: Any) -> str:
    loop = buffer.data
    kind = f"{type(loop).__name__}({loop.reduction_type})" if isinstance(loop, ir.Reduction) else type(loop).__name__
    over = f" over {list(loop.get_reduction_size())}" if loop.get_reduction_size() else ""
    body = re.sub(r", instance=\d+", "", loop.inner_fn_str())
    return f"{buffer.get_name()}: {kind}, {str(loop.dtype).removeprefix('torch.')}{list(loop.ranges)}{over}\n{body}"
