"""Scalar operations that we add to Inductor's Triton backend, under names of our own.

Inductor's own inline assembly differs on every supported torch, and its assertions cannot name an op.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import torch
from torch._inductor.codegen.triton import TritonOverrides
from torch._inductor.dtype_propagation import DtypePropagationOpsHandler
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.shape_propagation import ShapePropagationOpsHandler, get_broadcasted_shape
from torch._inductor.utils import sympy_index_symbol, triton_type
from torch._inductor.virtualized import V

__all__ = ["triton_type"]


def _shape(*variables: Any, **_: Any) -> Any:
    return reduce(get_broadcasted_shape, [variable.shape for variable in variables])


def _asm(asm_type: Any, *inputs: Any, call: tuple[Any, ...], output: int, instance: int) -> Any:
    spec, cse = asm_type(*call), V.kernel.cse
    key = f"toolkit_asm({', '.join(map(str, inputs))}, {call}, {instance})"
    if (known := cse.try_get(f"{key}[{output}]")) is not None:
        return known
    operands = [f"{value}.to({triton_type(dtype)})" for value, dtype in zip(inputs, spec.inputs, strict=True)]
    results = [cse.newvar(dtype=dtype, shape=_shape(*inputs)) for dtype in spec.outputs]
    V.kernel.compute.writelines(spec.statements(operands, list(map(str, results)), may_be_short=True))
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
    kernel.asserts_need_real_inputs = True  # torch 2.16 would otherwise tune the kernel on zeros, which may fail it
    return ok


def _only_where(index: Any, mask: Any) -> Any:
    copy = V.kernel.cse.generate(
        V.kernel.compute, f"tl.where({mask}, {index}, 0)", dtype=index.dtype, shape=_shape(index, mask)
    )
    copy.mask_vars.add(str(mask))  # every access through an index takes on that index's masks
    return copy


def _philox(seed: Any, counter: Any, *, word: int) -> str:
    """Inductor's own random ops take a seed or a counter of 32 bits, and give other numbers in C++."""
    return f"tl.randint4x({seed}, {counter})[{word}].to(tl.uint32).to(tl.int64)"


@cache
def install(asm_type: Any) -> None:
    """Teach Inductor the operations. Only new names are added, so no other kernel changes.

    Assembly passes through Inductor as a plain tuple. `asm_type(*call)` has its `inputs`, `outputs` and `statements`.
    """
    # name -> (what writes the Triton code, what gives the dtype of the result)
    operations: dict[str, tuple[Callable[..., Any], Callable[..., torch.dtype]]] = {
        "toolkit_asm": (partial(_asm, asm_type), lambda *_, call, output, instance: asm_type(*call).outputs[output]),
        "toolkit_check": (_check, lambda ok, message: torch.bool),
        "toolkit_only_where": (_only_where, lambda index, mask: torch.int64),
        "toolkit_philox": (_philox, lambda seed, counter, word: torch.int64),
        "toolkit_int64": (lambda value: f"{_with_its_masks(value)}.to(tl.int64)", lambda value: torch.int64),
    }
    for name, (write, dtype) in operations.items():
        setattr(DefaultHandler, name, DefaultHandler._call_default(name))
        setattr(TritonOverrides, name, staticmethod(write))
        setattr(DtypePropagationOpsHandler, name, staticmethod(dtype))
        setattr(ShapePropagationOpsHandler, name, staticmethod(_shape))
