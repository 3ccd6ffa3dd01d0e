"""Building Inductor's loop IR. A `Box` is one of its tensors, and `ops` makes its scalar operations."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.ops_handler import MockHandler
from torch._inductor.subgraph_lowering import PointwiseSubgraphLowering
from torch._inductor.utils import get_current_backend, ir_dataclass, use_aten_gemm_kernels
from torch._inductor.virtualized import V, ops
from torch._subclasses import FakeTensorMode

from toolkit._seam.inductor.lowering import sizes

__all__ = ["ops"]

Box = Any
Element = Callable[[Sequence[sympy.Expr]], Any]


def register(overload: Any, lower: Callable[..., Any]) -> None:
    """Make `lower` the lowering of an op. It gets its arguments as they are, with no promotion."""
    lowering.lowerings[overload] = lower


def current_node() -> torch.fx.Node | None:
    """The call that is being lowered."""
    return V.graph.current_node


def describe(argument: Any) -> tuple[tuple[Any, ...], torch.dtype, torch.device] | None:
    """The shape, dtype and device of a lowering's argument, if it is a tensor."""
    if not isinstance(argument, ir.IRNode):
        return None
    return tuple(map(sizes.from_sympy, argument.get_size())), argument.get_dtype(), argument.get_device()


def writes_triton(device: torch.device) -> bool:
    """Whether Inductor generates Triton for this device, and not C++."""
    return bool(get_current_backend(device.type) == "triton")


def writes_cpp_wrapper() -> bool:
    """Whether the code that calls the kernels is C++, and not Python."""
    return bool(V.graph.cpp_wrapper)


def is_inlined() -> bool:
    """Whether the op goes into another kernel's body, as in flex attention, where no buffer can be made."""
    return isinstance(V.graph, PointwiseSubgraphLowering)


def asserts_indices() -> bool:
    """Whether the user wants device-side assertions on indices, as Inductor has by default."""
    return bool(config.assert_indirect_indexing)


def loads_halves_as_float32() -> bool:
    """Whether Triton code widens float16 and bfloat16 as it loads them."""
    return bool(config.triton.codegen_upcast_to_fp32)


def call_eagerly(overload: Any, args: Sequence[Any]) -> Any:
    """Leave the op to its eager form."""
    return lowering.fallback_handler(overload, add_to_fallback_set=False)(*args)


def _ranges(shape: Sequence[Any]) -> list[sympy.Expr]:
    return [sympy.sympify(size) for size in shape]


def pointwise(device: torch.device, dtype: torch.dtype, shape: Sequence[Any], element: Element) -> Box:
    """A tensor that is computed where it is read, until something realizes it."""
    return ir.Pointwise.create(device=device, dtype=dtype, inner_fn=element, ranges=_ranges(shape))


def view(box: Box, order: Sequence[int], shape: Sequence[Any]) -> Box:
    """`box.permute(order).reshape(shape)`, with no copy."""
    if list(order) != sorted(order):
        box = lowering.permute(box, list(order))
    return box if list(box.get_size()) == _ranges(shape) else lowering.view(box, _ranges(shape))


def view_as(box: Box, dtype: torch.dtype) -> Box:
    """`box.view(dtype)`. It is a view of memory, so that no kernel has to know both dtypes."""
    if box.get_dtype() == dtype:
        return box
    return ir.TensorBox(ir.DtypeView.create(ir.ExternKernel.realize_input(box), dtype))


def reduction(
    device: torch.device, kind: str, dtypes: Sequence[torch.dtype], kept: Any, over: Any, element: Callable[..., Any]
) -> Box:
    """Reduce `element(kept index, reduced index)`. `dtypes` are those of the element and of the result."""
    box = ir.Reduction.create(device, dtypes[1], dtypes[0], element, _ranges(kept), _ranges(over), kind)
    if isinstance(box.data.data, ir.Reduction):  # a short one has become a Pointwise
        box.realize()
    return box


def scan(
    device: torch.device, dtypes: Sequence[torch.dtype], shape: Sequence[Any], elements: Sequence[Element], combine: Any
) -> list[Box] | None:
    """Scan the last dimension, or None where the backend has no scan."""
    boxes = ir.Scan.create(
        device, tuple(dtypes), tuple(elements), _ranges(shape), len(shape) - 1, combine, can_fallback_to_aten=False
    )
    return None if boxes[0] is None else list(boxes)


@ir_dataclass
class _ScanWithEpilogue(ir.Scan):
    """Its indices are those of the buffer that it stores, and it stores `epilogue(index, results)`."""

    epilogue: Callable[..., Any]

    def store_reduction(self, output_name: Any, indexer: Any, vars: Any, scan_vars: Any) -> Any:
        index = self.reindex(vars, scan_vars)
        results = ops.scan(self.dtypes, self.combine_fn, tuple(element(index) for element in self.inner_fns))
        return ops.store(output_name or "unnamed", indexer(index), self.epilogue(index, results))


def scan_with_epilogue(scanned: Box, like: Box, there: Any, back: Any, epilogue: Callable[..., Any]) -> Box | None:
    """`like`, computed in the loop of the scan that made `scanned`. None unless that is one plain loop.

    `there` takes an index of the scan to that of `like`, and `back` is its inverse.
    """
    scan: Any = getattr(scanned.data.data, "data", None)
    if type(scan) is not ir.Scan:
        return None
    elements = tuple(lambda index, element=element: element(back(index)) for element in scan.inner_fns)
    fields = {field.name: getattr(scan, field.name) for field in dataclasses.fields(scan)}
    fields |= {"dtype": like.get_dtype(), "size": list(like.get_size()), "inner_fn": elements[0], "inner_fns": elements}
    fields |= {"reindex": lambda outer, inner: there([*outer, *inner]), "epilogue": epilogue}
    box = ir.TensorBox.create(_ScanWithEpilogue(**fields))
    box.realize()
    box.freeze_layout()
    return box


def dry_run(box: Box) -> list[sympy.Expr]:
    """Run a tensor's element function without generating code. The result is the index that it got."""
    index = list(ir.Loops._index(box.get_size()))
    with V.set_ops_handler(MockHandler()), mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
        box.make_loader()(index)
    return index


def sort(keys: Box, descending: bool) -> list[Box]:
    """The values and indices of a stable sort of the last dimension. ATen sorts what Inductor cannot."""
    return list(lowering.lowerings[torch.ops.aten.sort.stable](keys, stable=True, dim=-1, descending=descending))


def matmul(left: Box, right: Box, dtype: torch.dtype) -> Box:
    """Of two matrices, or two batches. It is a library's, or under max-autotune the fastest template."""
    op = torch.ops.aten.mm if len(left.get_size()) == 2 else torch.ops.aten.bmm
    if dtype == left.get_dtype():
        return lowering.lowerings[op.default](left, right)
    if use_aten_gemm_kernels():
        return lowering.lowerings[op.default](left, right, dtype)
    # Inductor offers no template for `out_dtype=`, though they store any.
    layout = ir.FixedLayout(left.get_device(), dtype, [*left.get_size()[:-1], right.get_size()[-1]])
    return lowering.lowerings[op.default](left, right, layout=layout)


def scatter_add(total: Box, source: Sequence[Any], index: Callable[..., Any], element: Element) -> Box:
    """Add each element of a loop over `source` to `total`, atomically."""
    total.realize()
    scatter = ir.Scatter(
        device=total.get_device(),
        dtype=total.get_dtype(),
        inner_fn=element,
        ranges=_ranges(source),
        output_indexer=index,
        scatter_mode="atomic_add",
    )
    buffer = ir.ComputedBuffer(name=None, layout=ir.MutationLayoutSHOULDREMOVE(total), data=scatter)
    buffer.name = V.graph.register_buffer(buffer)
    V.graph.register_operation(buffer)
    return total


def loops_of(
    inputs: Mapping[str, tuple[Sequence[int], torch.dtype]], lower: Callable[[dict[str, Any]], Any]
) -> list[str]:
    """The text of each buffer that `lower` computes from contiguous inputs of these shapes and dtypes."""
    empty = torch.fx.Graph()
    node = empty.output(())
    graph = GraphLowering(torch.fx.GraphModule(torch.nn.Module(), empty))
    graph.current_node = node
    with (
        V.set_graph_handler(graph),
        V.set_fake_mode(FakeTensorMode()),
        V.set_current_node(node),
        config.patch(split_reductions=False),
    ):
        for name, (shape, dtype) in inputs.items():
            layout = ir.FixedLayout(torch.device("cpu"), dtype, [sympy.Integer(size) for size in shape])
            graph.graph_inputs[name] = ir.TensorBox.create(ir.InputBuffer(name=name, layout=layout))
        for output in lower(dict(graph.graph_inputs)):
            output.realize()
        for buffer in graph.buffers:
            buffer.decide_layout()
        return [_text(buffer) for buffer in graph.buffers if not isinstance(buffer, ir.MultiOutput)]


def _text(buffer: Any) -> str:
    if isinstance(buffer, ir.ExternKernel):
        return f"{buffer.get_name()}: {buffer.op_overload}({', '.join(each.get_name() for each in buffer.inputs)})\n"
    loop = buffer.data
    kind = f"{type(loop).__name__}({loop.reduction_type})" if isinstance(loop, ir.Reduction) else type(loop).__name__
    over = f" over {list(loop.get_reduction_size())}" if loop.get_reduction_size() else ""
    body = re.sub(r", instance=\d+", "", loop.inner_fn_str())
    return f"{buffer.get_name()}: {kind}, {str(loop.dtype).removeprefix('torch.')}{list(loop.ranges)}{over}\n{body}"
