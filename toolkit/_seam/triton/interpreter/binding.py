"""From a launch as Python writes it to the arguments that the front end takes."""

from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, TensorWrapper, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from toolkit._seam.inductor import autotuners
from toolkit._seam.triton import jit
from toolkit._seam.triton.interpreter.walker import CallStack, as_value
from toolkit.errors import ToolkitError

# Every GPU gives a launch's arguments the same types, and no option of a launch changes an emulated value.
_ANY_GPU = GPUTarget("cuda", 90, 32)
_AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
_ARGUMENT_TYPES = (
    torch.Tensor,
    TensorWrapper,
    TensorDescriptor,
    tuple,
    int,
    float,
    NoneType,
    tl.constexpr,
    JITFunction,
)


class BoundLaunch(NamedTuple):
    """A kernel with the value and Triton's type name of each parameter. `arch` is a number such as 90, or "gfx942"."""

    function: Any
    values: dict[str, Any]
    types: dict[str, Any]
    grid: Any
    arch: int | str
    multiples_of_16: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.function.__name__


def of_generated(kernel: Any, config: Any, args: tuple[Any, ...]) -> BoundLaunch:
    """What the wrapper's `kernel.run(*args)` launches under `config`."""
    if kernel.fn.fn is None:  # Inductor's compile workers strip the function
        kernel = autotuners.load(autotuners.module_source(kernel), autotuners.name_of(kernel))
    values, grid = autotuners.bind(kernel, config, args)
    meta, names = kernel.triton_meta, kernel.fn.arg_names
    types = {**meta["signature"], **dict.fromkeys(meta["constants"], "constexpr")}
    types |= {p.name: "constexpr" for p in kernel.fn.params if p.is_constexpr}
    hints = meta["configs"][0] if meta.get("configs") else {}
    aligned = tuple(names[path[0]] for path, said in hints.items() if ["tt.divisibility", 16] in map(list, said))
    # A 0-d CPU tensor is passed by value, but Inductor gives it the name and the hint of a pointer.
    aligned = tuple(name for name in aligned if not name.startswith("in_ptr") or types[name].startswith("*"))
    return BoundLaunch(kernel.fn, values, types, grid, kernel.device_props.cc, aligned)


def of_jit(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], arch: int | str) -> BoundLaunch:
    """What `kernel[grid](*args, **kwargs)` launches. An autotuner's first config fills in what `kwargs` leaves out."""
    jit.refuse_gluon(kernel, "which the emulator cannot run")
    kwargs = dict(kwargs)
    while isinstance(kernel, (Autotuner, Heuristics)):
        named = dict(zip(kernel.arg_names, args, strict=False))
        if isinstance(kernel, Heuristics):
            for name, rule in kernel.values.items():
                kwargs[name] = rule({**named, **kwargs})
        else:
            kwargs = {**kernel.configs[0].all_kwargs(), **kwargs}
            if kernel.configs[0].pre_hook:
                kernel.configs[0].pre_hook({**named, **kwargs})
        kernel = kernel.fn
    if not isinstance(kernel, JITFunction):
        hint = "Unset TRITON_INTERPRET" if triton.knobs.runtime.interpret else "Pass a @triton.jit function"
        raise ToolkitError(f"A {type(kernel).__name__} is not a Triton kernel. {hint}.")
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    for name in (p.name for p in kernel.params if not p.is_constexpr):
        if not isinstance(value := given.get(name), _ARGUMENT_TYPES):
            raise ToolkitError(f"The argument {name} is a {type(value).__name__}, which Triton does not take.")
    try:
        found = jit.specialise(kernel, _ANY_GPU, args, kwargs, {"enable_fp_fusion": False})
        if unknown := found.given.keys() - {*vars(found.options), *_AMD_OPTIONS}:
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    except (TypeError, OverflowError) as error:
        reason = str(error).removeprefix("dynamic_func() ")
        raise ToolkitError(f"The arguments do not fit the kernel {kernel.__name__}: {reason}.") from None
    sizes = grid({**kwargs, **found.arguments}) if callable(grid) else grid
    return BoundLaunch(kernel, found.arguments, found.signature, sizes, arch)


def tensors(launch: BoundLaunch) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor that the kernel is given, by the name of its parameter."""

    def find(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(value, (TensorDescriptor, TensorWrapper)):
            yield from find(name, value.base)
        elif isinstance(value, torch.Tensor):
            yield name, value
        elif isinstance(value, tuple):
            for i, item in enumerate(value):
                yield from find(f"{name}[{i}]", item)

    for name, value in launch.values.items():
        yield from find(name, value)


def arguments(launch: BoundLaunch, stack: CallStack) -> dict[str, Any]:
    """The kernel's parameters as the front end's values."""
    return {name: _convert(name, value, launch.types.get(name), stack) for name, value in launch.values.items()}


def _convert(name: str, value: Any, declared: Any, stack: CallStack) -> Any:
    if declared == "constexpr" or value is None or isinstance(value, (tl.constexpr, str, tl.dtype, JITFunction)):
        return as_value(value)
    if isinstance(value, tuple):
        items = [_convert(f"{name}[{i}]", item, None, stack) for i, item in enumerate(value)]
        return tl.tuple(items, tl.tuple_type([item.type for item in items], getattr(value, "_fields", None)))
    if isinstance(value, TensorDescriptor):
        base, shape = (_convert(name, part, None, stack) for part in (value.base, tuple(value.shape)))
        block = list(map(tl.constexpr, value.block_shape))
        return stack.semantic.make_tensor_descriptor(base, list(shape), list(value.strides), block, value.padding)
    dtype = tl.str_to_ty(declared or mangle_type(value), None)
    if not dtype.is_ptr():
        return stack.semantic.scalar_constant(value.item() if isinstance(value, torch.Tensor) else value, dtype)
    tensor = value.base if isinstance(value, TensorWrapper) else value
    return tl.tensor(stack.builder.create_pointer_to(tensor, dtype.element_ty.to_ir(stack.builder), name), dtype)
