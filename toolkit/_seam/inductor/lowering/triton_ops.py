"""Scalar operations that we add to Inductor's Triton backend, under names of our own.

Inductor's own inline assembly differs on every supported torch, and its assertions cannot name an op.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._inductor.codegen.triton import TritonOverrides
from torch._inductor.dtype_propagation import DtypePropagationOpsHandler
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.shape_propagation import ShapePropagationOpsHandler, get_broadcasted_shape
from torch._inductor.utils import sympy_index_symbol, triton_type
from torch._inductor.virtualized import V


class AsmCall(NamedTuple):
    """The arguments of one `tl.inline_asm_elementwise`, with the dtypes that its registers hold."""

    text: str
    constraints: str
    inputs: tuple[torch.dtype, ...]
    outputs: tuple[torch.dtype, ...]
    pack: int
    is_pure: bool


def asm_lines(call: AsmCall, operands: list[str], results: list[str], may_be_short: bool) -> list[str]:
    """Triton statements that assign `results`. No backslash appears, since torch versions escape them differently."""
    text = f'"""{call.text} """' if "\n" in call.text else f"'{call.text}'"
    types = ", ".join(map(triton_type, call.outputs))
    options = f"dtype={f'({types})' if len(results) > 1 else types}, is_pure={call.is_pure}, pack={call.pack}"

    def statement(values: list[str]) -> list[str]:
        arguments = f"{text}, '{call.constraints}', [{', '.join(values)}], {options}"
        return f"{', '.join(results)} = tl.inline_asm_elementwise({arguments})".split("\n")

    if call.pack == 1 or not may_be_short:
        return statement(operands)
    # Triton aborts on a block of fewer elements than `pack`. There, each element fills a whole pack.
    repeats = range(call.pack.bit_length() - 1)
    repeated = [functools.reduce(lambda value, _: f"tl.join({value}, {value})", repeats, each) for each in operands]
    short = statement(repeated) + [f"{result} = tl.split({result})[0]" for result in results for _ in repeats]
    long_enough = " or ".join(f"{operand}.numel >= {call.pack}" for operand in operands)
    return [f"if {long_enough}:", *(f"    {s}" for s in statement(operands)), "else:", *(f"    {s}" for s in short)]


def _shape(*variables: Any, **_: Any) -> Any:
    return functools.reduce(get_broadcasted_shape, [variable.shape for variable in variables])


def _asm(*inputs: Any, call: tuple[Any, ...], output: int, instance: int) -> Any:
    spec, cse = AsmCall(*call), V.kernel.cse
    key = f"toolkit_asm({', '.join(map(str, inputs))}, {call}, {instance})"
    if (known := cse.try_get(f"{key}[{output}]")) is not None:
        return known
    operands = [f"{value}.to({triton_type(dtype)})" for value, dtype in zip(inputs, spec.inputs, strict=True)]
    results = [cse.newvar(dtype=dtype, shape=_shape(*inputs)) for dtype in spec.outputs]
    V.kernel.compute.writelines(asm_lines(spec, operands, list(map(str, results)), may_be_short=True))
    for position, result in enumerate(results):
        cse.put(f"{key}[{position}]", result)
    return results[output]


def _with_its_masks(value: Any) -> Any:
    """`ops.value_expr`, in torches that have it, forgets that lanes past the end of a block's axes hold nothing."""
    axes = {str(size) for size in value.shape or ()}
    trees = [tree for tree in V.kernel.active_range_trees() if f"{tree.prefix.upper()}BLOCK" in axes]
    value.mask_vars.update(f"{tree.prefix}mask" for tree in trees)
    return value


def _check(ok: Any, *, message: str) -> Any:
    """An assertion ends in a barrier. The access is masked anyway, so it goes after the loads and the loop."""
    kernel = V.kernel
    if kernel.cse.try_get(key := f"toolkit_check({ok}, {kernel._load_mask})") is not None:
        return ok
    kernel.cse.put(key, ok)
    indexing = kernel.indexing(sympy_index_symbol(str(_with_its_masks(ok))), block_ptr=False)
    condition = f"({ok} | ~({indexing.mask_str}))" if indexing.has_mask() else str(ok)
    if kernel.inside_reduction and not kernel.persistent_reduction:
        so_far = f"_{kernel.cse.newvar(dtype=torch.bool, shape=tuple(kernel.dense_size_list()))}"
        kernel.body.writeline(f"{so_far} = tl.full({kernel.dense_size_str()}, True, tl.int1)")
        kernel.compute.writeline(f"{so_far} = {so_far} & {condition}")
        kernel.post_loop_combine.writeline(f'tl.device_assert({so_far}, "{message}")')
    else:
        kernel.stores.writeline(f'tl.device_assert({condition}, "{message}")')
    if hasattr(kernel, "asserts_need_real_inputs"):
        kernel.asserts_need_real_inputs = True
    return ok


def _only_where(index: Any, mask: Any) -> Any:
    copy = V.kernel.cse.generate(
        V.kernel.compute, f"tl.where({mask}, {index}, 0)", dtype=index.dtype, shape=_shape(index, mask)
    )
    copy.mask_vars.add(str(mask))  # every access through an index takes on that index's masks
    return copy


# name -> (what writes the Triton code, what gives the dtype of the result)
_OPERATIONS: dict[str, tuple[Callable[..., Any], Callable[..., torch.dtype]]] = {
    "toolkit_asm": (_asm, lambda *inputs, call, output, instance: AsmCall(*call).outputs[output]),
    "toolkit_check": (_check, lambda ok, message: torch.bool),
    "toolkit_only_where": (_only_where, lambda index, mask: torch.int64),
    "toolkit_int64": (lambda value: f"{_with_its_masks(value)}.to(tl.int64)", lambda value: torch.int64),
}


@functools.cache
def install() -> None:
    """Teach Inductor the operations. Only new names are added, so no other kernel changes."""
    for name, (write, dtype) in _OPERATIONS.items():
        setattr(DefaultHandler, name, DefaultHandler._call_default(name))
        setattr(TritonOverrides, name, staticmethod(write))
        setattr(DtypePropagationOpsHandler, name, staticmethod(dtype))
        setattr(ShapePropagationOpsHandler, name, staticmethod(_shape))
