"""The record of a call that a wrapper makes to ATen or to another library."""

import re
from typing import Any

import sympy
import torch

from toolkit._seam.inductor.watching.schedule import is_library
from toolkit.codegen.output_code.symbols import RecordedSizes, UnknownSize
from toolkit.codegen.output_code.wrappers import WrapperCall, WrapperTensor
from toolkit.codegen.work import work_of
from toolkit.records.work import Work


def kind_of(call: WrapperCall) -> str:
    if call.name == "aten.randint.low_out":
        return "seeds"
    if call.name == "aten.copy_":
        return "copy"
    if not call.name.startswith("torch.ops.") and call.name.startswith("torch."):
        return "final reduction"
    return "library" if is_library(call.name) else "fallback"


def op_of(call: WrapperCall) -> str:
    """'aten.mm.default', for 'extern_kernels.mm'."""
    name = re.sub(r"^(extern_kernels|torch(?!\.ops))\.", "aten.", call.name).removeprefix("torch.ops.")
    name = name.replace("bias_addmm", "addmm")
    return name if name.count(".") > 1 else f"{name}.default"


def tensors_of(value: Any) -> list[WrapperTensor]:
    if isinstance(value, list):
        return [tensor for item in value for tensor in tensors_of(item)]
    return [value] if isinstance(value, WrapperTensor) else []


def work_of_call(call: WrapperCall, sizes: RecordedSizes) -> Work | None:
    """None if the file lacks a size. A result whose dtype it does not state has that of the first argument."""
    dtypes = [tensor.dtype for tensor in tensors_of([*call.args, *call.kwargs.values()]) if tensor.dtype]
    for result in (call.result, *call.result.items.values()):
        result.dtype = result.dtype or next(iter(dtypes), "")

    def on_meta(value: Any) -> Any:
        if isinstance(value, list):
            return [on_meta(item) for item in value]
        if not isinstance(value, WrapperTensor):
            return sizes.hint(value) if isinstance(value, sympy.Expr) else value
        dtype, layout = vars(torch).get(value.dtype or value.storage.dtype or call.result.dtype), value.layout(sizes)
        if layout is None or not isinstance(dtype, torch.dtype):
            raise UnknownSize
        return torch.empty_strided(*layout, dtype=dtype, device="meta")

    kwargs = dict(call.kwargs)
    results = [kwargs.pop("out", call.result), *call.result.items.values()]
    try:
        op = _aten_op(op_of(call))
        named = {name: on_meta(value) for name, value in kwargs.items()}
        return work_of(op, on_meta(call.args), named, [on_meta(r) for r in tensors_of(results) if r.shape is not None])
    except UnknownSize:
        return None


def _aten_op(name: str) -> Any:
    """It is only asked for its schema. Any other op goes by its name, since this process need not have it."""
    namespace, packet, overload = name.split(".")[:3]
    found = getattr(torch.ops.aten, packet, None) if namespace == "aten" and not packet.startswith("__") else None
    return getattr(found, overload) if found is not None and overload in found.overloads() else name
