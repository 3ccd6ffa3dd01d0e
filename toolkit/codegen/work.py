"""The FLOPs and bytes of a generated kernel, and of an ATen op on real, meta or fake tensors."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from toolkit._seam.dynamo.fake_tensors import hint
from toolkit._seam.fake_gpu.dispatch import named_arguments, written_arguments
from toolkit._seam.inductor.watching.names import dtype_name, op_name
from toolkit._seam.tensors import tensors_in
from toolkit.memory import distinct_shape
from toolkit.records.kernel import KernelRecord, Origin
from toolkit.records.work import Operand, Work, WorkKind

_MATMUL = re.compile(r"aten\.(mm|addmm|bmm|baddbmm|mv|addmv|dot|_addmm_activation|_int_mm|_scaled_mm\w*)\.")
_ATTENTION = re.compile(r"aten\._scaled_dot_product_(flash|efficient|cudnn)_attention|higher_order\.(flex)_attention")
_GATHER = re.compile(r"aten\.(embedding|index|index_select|gather|take)\.")
_KINDS: dict[WorkKind, re.Pattern[str]] = {
    "copy": re.compile(r"aten\.(clone|copy_?|cat|stack)\."),
    "scatter": re.compile(r"scatter|index_(put|add)|embedding\w*_backward"),
    "reduction": re.compile(r"softmax|norm|loss|\.(sum|mean|var\w*|std\w*|a?max|a?min|arg\w+|any|all|cum\w+)\."),
    "pointwise": re.compile(r"aten\.(_foreach_|_fused_|_to_copy|fill|zero|ones|full|rand|native_dropout)"),
}
MOVES_ONLY = re.compile(
    r"\.(\w*view|reshape|permute|expand|\w*squeeze|slice|select|alias|clone|convert_element_type)\."
)
# Ops that take a tensor for its shape, dtype or device, or overwrite it whole.
_READS_NOTHING = re.compile(r"aten\.(\w+_like|new_\w+|fill_|zero_|normal_|uniform_|bernoulli_)\.")


def operand_of(name: str, tensor: Tensor, written: bool = False) -> Operand:
    """A size that depends on data counts as 1."""
    sizes = tensor.shape, tensor.stride() if tensor.layout == torch.strided else (1,) * tensor.ndim
    shape, strides = (tuple(1 if hint(n) is None else int(hint(n)) for n in part) for part in sizes)
    size = math.prod(distinct_shape(shape, strides)) * tensor.element_size()
    return Operand(name, dtype_name(tensor.dtype), shape, strides, size, written)


def tensors_of(op: Any, args: Any, kwargs: Mapping[str, Any], result: Any) -> Iterator[tuple[str, Tensor, bool]]:
    """(name, tensor, whether it is written) for each tensor whose values an op touches. One may be there twice."""
    name, written = op_name(op), written_arguments(op)
    for argument, value in named_arguments(op, args, dict(kwargs)).items():
        overwritten = argument in written and (argument in kwargs or name.startswith("aten.copy_."))
        for tensor in tensors_in(value):
            if not overwritten and not _READS_NOTHING.match(name):
                yield argument, tensor, False
            if argument in written:
                yield argument, tensor, True
    given = {id(tensor) for tensor in tensors_in((args, kwargs))}
    yield from (("result", tensor, True) for tensor in tensors_in(result) if id(tensor) not in given)


def work_of(op: Any, args: Any, kwargs: Mapping[str, Any], result: Any) -> Work:
    """
    >>> work_of(torch.ops.aten.mm.default, (a, b), {}, a @ b).flops
    """
    name, given = op_name(op), named_arguments(op, args, dict(kwargs))
    operands = tuple(operand_of(*each) for each in tensors_of(op, args, kwargs, result))
    work = Work("other", operands, sum(operand.bytes for operand in operands))
    if _MATMUL.match(name):
        return _matmul(work)
    if name.startswith(("aten.convolution.", "aten.convolution_backward.")):
        return _convolution(work, given)
    if found := _ATTENTION.match(name):
        return _attention(work, given, found[1] or found[2], "backward" in name)
    if _GATHER.match(name) and len(operands) > 1:  # it reads no more of the table than it writes
        return replace(work, kind="pointwise", bytes=work.bytes - max(0, operands[0].bytes - operands[-1].bytes))
    if torch.Tag.pointwise in getattr(op, "tags", ()) and not _KINDS["copy"].match(name):
        return replace(work, kind="pointwise")
    return replace(work, kind=next((kind for kind, pattern in _KINDS.items() if pattern.search(name)), "other"))


def work_of_node(node: fx.Node, is_extern: bool) -> Work | None:
    """For a call that Inductor leaves to ATen, and for one that it may generate from a template."""
    name = op_name(node.target)
    if not (is_extern or _MATMUL.match(name) or _ATTENTION.match(name) or name.startswith("aten.convolution")):
        return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
    return work_of(node.target, args, kwargs, node.meta.get("val"))


def _precision(operand: Operand, library: Any) -> str:
    return "tf32" if operand.dtype == "f32" and library.fp32_precision == "tf32" else operand.dtype


def _matmul(work: Work) -> Work:
    factors = [o for o in work.inputs if o.name in ("mat1", "mat2", "batch1", "batch2", "mat", "vec", "tensor")]
    if len(factors) < 2:
        factors = work.inputs[:2]  # type: ignore[assignment]
    left, right = factors[:2]
    flops = 2 * left.elements * (right.shape[-1] if len(right.shape) > 1 else 1)
    precision = _precision(left, torch.backends.cuda.matmul)
    matrices = [left, right, *(o for o in work.operands if o.written)]
    misaligned = precision not in ("f32", "f64") and any(map(misaligned_stride, matrices))
    return replace(work, kind="matmul", flops=flops, precision=precision, form="misaligned" * misaligned)


def misaligned_stride(matrix: Operand) -> int:
    """The distance between rows, if it is no multiple of the 16 bytes that fast matmul kernels load at once; else 0."""
    if len(matrix.shape) < 2 or min(matrix.shape[-2:]) <= 1:
        return 0
    itemsize = matrix.bytes // max(1, math.prod(distinct_shape(matrix.shape, matrix.strides)))
    leading = max(matrix.strides[-2:])
    return leading if leading * itemsize % 16 else 0


def _convolution(work: Work, given: Mapping[str, Any]) -> Work:
    image, weight = (operand_of(name, given[name]) for name in ("input", "weight"))
    output = work.operand("grad_output", "result")
    if output is None:
        return work
    products = sum(given["output_mask"][:2]) if "output_mask" in given else 1
    flops = 2 * products * (image if given["transposed"] else output).elements * math.prod(weight.shape[1:])
    form = ""
    if given["groups"] > 1 and weight.shape[1] == 1:
        form = "depthwise backward" if "output_mask" in given else "depthwise"
    elif image.shape[1] % 8:
        form = "few channels"
    precision = _precision(image, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    return replace(work, kind="convolution", flops=flops, precision=precision, form=form)


def _attention(work: Work, given: Mapping[str, Any], backend: str, backward: bool) -> Work:
    """The backward pass has five products to the forward's two. Flex attention counts as dense."""
    query, key, value = [o for o in work.inputs if not o.name.startswith("grad_out")][:3]
    rows, columns, width = query.shape[-2], key.shape[-2], query.shape[-1]
    pairs = rows * columns
    if given.get("is_causal"):
        diagonal = min(rows, columns)
        pairs = diagonal * (diagonal + 1) // 2 + (rows - diagonal) * columns
    depth = 3 * width + 2 * value.shape[-1] if backward else width + value.shape[-1]
    form = backend + " with a mask" * (given.get("attn_bias") is not None)
    flops = 2 * math.prod(query.shape[:-2]) * pairs * depth
    return replace(work, kind="attention", flops=flops, precision=query.dtype, form=form)


def work_of_kernel(kernel: KernelRecord, origins: Sequence[Origin]) -> Work:
    """Of a launch that stands for these nodes."""
    product = next((origin.work for origin in origins if origin.work and origin.work.flops), None)
    if product and (kernel.kind == "template" or "tl.dot(" in kernel.source):
        return replace(product, bytes=kernel.bytes_moved)
    types = {argument.type for argument in kernel.arguments if argument.role == "pointer"}
    kind: WorkKind = "reduction" if "reduction" in kernel.kind or "scan" in kernel.kind else "pointwise"
    if kernel.kind == "hand_written":
        kind = "other"
    elif any(access.kind == "atomic" for access in kernel.accesses):
        kind = "scatter"
    elif len(types) == 1 and origins and all(MOVES_ONLY.search(origin.op) for origin in origins):
        kind = "copy"
    return Work(kind, bytes=kernel.bytes_moved)
