"""From a launch as Python writes it to the arguments that the front end takes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, TensorWrapper, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from toolkit._seam.inductor import autotuners
from toolkit._seam.triton.configs import CONFIG_OPTIONS
from toolkit._seam.triton.interpreter.values import Fault, Handle, Pointer, address_of, storage
from toolkit._seam.triton.interpreter.walker import Thread, as_value
from toolkit._seam.triton.jit import refuse_gluon
from toolkit.errors import ToolkitError

_OPTIONS = {*CONFIG_OPTIONS, "enable_fp_fusion", "debug", "launch_cooperative_grid", "launch_pdl"}
_OPTIONS |= {"waves_per_eu", "matrix_instr_nonkdim", "kpack", "extern_libs", "ir_override", "enable_reflect_ftz"}


class Launch(NamedTuple):
    """One launch. `types` has Triton's name for the type of each parameter that declares one."""

    function: Any
    values: dict[str, Any]
    types: dict[str, str]
    grid: tuple[int, int, int]
    multiples_of_16: tuple[str, ...] = ()
    arch: str = "sm90"

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def backend(self) -> str:
        return "hip" if self.arch.startswith("gfx") else "cuda"


def of_generated(kernel: Any, config: Any, args: tuple[Any, ...]) -> Launch:
    """What the wrapper's `kernel.run(*args)` launches under `config`."""
    if kernel.fn.fn is None:  # Inductor's compile workers strip the function
        kernel = autotuners.load(autotuners.module_source(kernel), autotuners.name_of(kernel))
    values, grid = autotuners.bind(kernel, config, args)
    meta, names, card = kernel.triton_meta, kernel.fn.arg_names, kernel.device_props
    types = {**meta["signature"], **dict.fromkeys(meta["constants"], "constexpr")}
    types |= {p.name: "constexpr" for p in kernel.fn.params if p.is_constexpr}
    hints = meta["configs"][0] if meta.get("configs") else {}
    aligned = tuple(names[path[0]] for path, said in hints.items() if ["tt.divisibility", 16] in map(list, said))
    # A 0-d CPU tensor is passed by value, but Inductor gives it the name and the hint of a pointer.
    aligned = tuple(name for name in aligned if not name.startswith("in_ptr") or types[name].startswith("*"))
    return on_card(Launch(kernel.fn, values, types, grid, aligned), card.cc)


def on_card(launch: Launch, arch: int | str) -> Launch:
    """The same launch for a GPU of this architecture: 90, or "gfx942"."""
    return launch._replace(arch=arch if isinstance(arch, str) else f"sm{arch}")


def of_jit(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Launch:
    """What `kernel[grid](*args, **kwargs)` launches. An autotuner's first config fills in what `kwargs` leaves out."""
    refuse_gluon(kernel, "which the emulator cannot run")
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
    try:
        bound = kernel.signature.bind(
            *args, **{k: v for k, v in kwargs.items() if k in kernel.arg_names or k not in _OPTIONS}
        )
    except TypeError as error:
        raise ToolkitError(f"The arguments do not fit the kernel {kernel.__name__}: {error}.") from None
    bound.apply_defaults()
    values, types = dict(bound.arguments), {}
    for p in kernel.params:
        value = values[p.name]
        if p.is_constexpr or (type(value) is int and value == 1 and not (p.do_not_specialize or p.annotation_type)):
            types[p.name] = "constexpr"
        elif p.annotation_type:
            types[p.name] = p.annotation_type
    sizes = grid({**kwargs, **values}) if callable(grid) else grid
    if not (isinstance(sizes, (tuple, list)) and 1 <= len(sizes) <= 3 and all(hasattr(n, "__index__") for n in sizes)):
        raise ToolkitError(f"The grid of {kernel.__name__} is {sizes!r:.60}. Give a tuple of one to three integers.")
    x, y, z = (*map(int, sizes), 1, 1)[:3]
    return Launch(kernel, values, types, (x, y, z))


def tensors(launch: Launch) -> Iterator[tuple[str, torch.Tensor]]:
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


def arguments(launch: Launch, thread: Thread) -> dict[str, Any]:
    """The kernel's parameters as the front end's values."""
    for name in launch.multiples_of_16:
        value = launch.values[name]
        if (address_of(value) if isinstance(value, torch.Tensor) else value if isinstance(value, int) else 0) % 16:
            what = "the address of " * isinstance(value, torch.Tensor)
            raise Fault(f"the kernel was generated on the promise that {what}{name} is a multiple of 16, and it is not")
    return {name: _convert(name, value, launch.types.get(name), thread) for name, value in launch.values.items()}


def _convert(name: str, value: Any, declared: Any, thread: Thread) -> Any:
    if declared == "constexpr" or value is None or isinstance(value, (tl.constexpr, str, tl.dtype, JITFunction)):
        return as_value(value)
    if isinstance(value, tuple):
        items = [_convert(f"{name}[{i}]", item, None, thread) for i, item in enumerate(value)]
        return tl.tuple(items, tl.tuple_type([item.type for item in items], getattr(value, "_fields", None)))
    if isinstance(value, TensorDescriptor):
        base, shape = (_convert(name, part, None, thread) for part in (value.base, tuple(value.shape)))
        block = list(map(tl.constexpr, value.block_shape))
        return thread.semantic.make_tensor_descriptor(base, list(shape), list(value.strides), block, value.padding)
    if not isinstance(value, (torch.Tensor, TensorWrapper, int, float)):
        raise Fault(f"the argument {name} is a {type(value).__name__}, which Triton does not take")
    parse: Callable[..., Any] = tl.str_to_ty
    dtype = parse(declared or mangle_type(value), None)
    if not dtype.is_ptr():
        number = value.item() if isinstance(value, torch.Tensor) else value
        if (
            dtype.is_int()
            and dtype.primitive_bitwidth > 1
            and abs(number + 0.5) > 2 ** (dtype.primitive_bitwidth - dtype.is_int_signed())
        ):
            raise Fault(f"the argument {name} is {number}, which does not fit its type {dtype}")
        return thread.semantic.scalar_constant(number, dtype)
    if isinstance(value, (int, float)):
        raise Fault(f"the argument {name} should be a tensor, but is {value!r}")
    address = address_of(value.base if isinstance(value, TensorWrapper) else value)
    pointer = Pointer(dtype.element_ty.to_ir(thread.builder), frozenset([name]))
    return tl.tensor(Handle(np.array([address], storage(pointer)), pointer), dtype)
