"""Gluon kernels, which share Triton's JIT and back end but have a front end of their own."""

from typing import Any

from torch._inductor.codegen import wrapper

from toolkit._seam.patching import Patches
from toolkit._seam.triton.jit import refuse_gluon


def refuse_in_graphs(patches: Patches) -> None:
    """Inductor copies a kernel's text under `@triton.jit`, which turns Gluon into another language."""

    @patches.around(wrapper.PythonWrapperCodegen, "define_user_defined_triton_kernel")
    def define(original: Any, codegen: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_gluon(kernel, "which torch.compile cannot put in a graph")
        return original(codegen, kernel, *args, **kwargs)


def is_aggregate(value: Any) -> bool:
    return hasattr(value, "__triton_aggregate__")
