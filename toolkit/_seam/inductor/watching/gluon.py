"""Gluon kernels, which share Triton's JIT and back end but have a front end of their own."""

import dataclasses
import re
import types
from collections.abc import Iterator
from typing import Any

import triton
from torch._inductor.codegen import wrapper
from triton.runtime import jit

from toolkit._seam.patching import Patches
from toolkit._seam.triton.jit import refuse_gluon
from toolkit.errors import ToolkitError


def refuse_in_graphs(patches: Patches) -> None:
    """Inductor copies a kernel's text under `@triton.jit`, which turns Gluon into another language."""

    @patches.around(wrapper.PythonWrapperCodegen, "define_user_defined_triton_kernel")
    def define(original: Any, codegen: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_gluon(kernel, "which torch.compile cannot put in a graph")
        return original(codegen, kernel, *args, **kwargs)


def imports(kernel: Any, constants: list[Any]) -> list[str]:
    """The imports that Inductor's copy of a Gluon kernel lacks: Gluon's modules, and the classes of its layouts."""
    lines, functions = ["from triton.experimental import gluon"], [kernel]
    named = [("", value) for value in constants]
    for function in functions:  # grows as helpers are found
        scope = function.get_capture_scope()
        names = set(re.findall(r"(?<![\w.])\w+", function.src)) & scope.keys() - {*function.fn.__code__.co_varnames}
        named += [(name, scope[name]) for name in sorted(names)]
        helpers = {id(value): value for _, value in named if isinstance(value, jit.JITCallable)}
        functions += [helper for helper in helpers.values() if not any(helper is known for known in functions)]
    for name, value in named:
        if isinstance(value, types.ModuleType) and value.__name__.startswith("triton."):
            lines.append(f"import {value.__name__} as {name}")
        elif name and hasattr(value, "__triton_aggregate__"):
            raise ToolkitError(
                f"The Gluon kernel {kernel.__name__} uses the aggregate class {name}, which tk.inspect cannot copy. "
                "Pass its fields to the helpers one by one."
            )
        for kind in _layout_classes(value.value if isinstance(value, triton.language.constexpr) else value):
            lines.append(f"from {kind.__module__} import {kind.__name__}")
    return list(dict.fromkeys(lines))


def _layout_classes(value: Any) -> Iterator[type]:
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("triton."):
        yield type(value)
        for field in dataclasses.fields(value):
            yield from _layout_classes(getattr(value, field.name))
