"""Inductor's own description of each kernel parameter, with the reason for every alignment hint that it withholds."""

from typing import Any

import sympy
from torch._inductor import config, ir, select_algorithm
from torch._inductor.codegen import common, triton, triton_combo_kernel, triton_utils, wrapper
from torch._inductor.virtualized import V

from toolkit._seam.inductor.watching import sizes
from toolkit.errors import SeamError
from toolkit.patching import Patches
from toolkit.records.drafts import GraphDraft, KernelDraft
from toolkit.records.kernel import Argument


class Signatures:
    """Keeps what `config_of` was given, under what it returned, which ends up in the kernel's `triton_meta`."""

    def __init__(self, patches: Patches) -> None:
        self.seen: dict[int, tuple[Any, list[Any]]] = {}
        for module in (triton, triton_combo_kernel, select_algorithm, wrapper):
            patches.around(module, "config_of")(self._keep)

    def _keep(self, original: Any, args: list[Any], **options: Any) -> Any:
        hints = original(args, **options)
        self.seen[id(hints)] = hints, list(args)
        return hints

    def declare(self, kernel: KernelDraft, triton_meta: dict[str, Any], graph: GraphDraft) -> None:
        """Fill in a draft's parameters, the sizes among them, and the bytes behind its pointers."""
        if (found := self.seen.get(id(triton_meta["configs"][0]))) is None:
            raise SeamError("Inductor declared a kernel without config_of. This torch is not supported.")
        for name, arg in zip(triton_meta["signature"], found[1], strict=False):
            role, value, why_not = _describe(arg, graph)
            kernel.declared[name] = Argument(name, "", role, value, why_not=why_not, elements=_elements(arg))
            if role == "size":
                kernel.sizes[name] = sizes.hint(arg.expr)
            elif isinstance(arg, common.TensorArg):
                kernel.tensor_bytes[name] = sizes.buffer_bytes(arg.buffer) if role == "pointer" else 0
            elif role == "workspace":
                kernel.tensor_bytes[name] = sizes.hint(arg.count) * arg.dtype.itemsize


def _elements(arg: Any) -> int:
    if isinstance(arg, common.WorkspaceArg):
        return sizes.hint(arg.count)
    buffer = V.graph.try_get_buffer(arg.buffer) if isinstance(arg, common.TensorArg) else None
    if buffer is None or not buffer.has_tensor_output():
        return 0
    spans = zip(buffer.get_size(), buffer.get_stride(), strict=True)
    last = sum((sizes.hint(size) - 1) * sizes.hint(stride) for size, stride in spans)
    return (last + 1) * buffer.get_dtype().itemsize // arg.dtype.itemsize


def _describe(arg: Any, graph: GraphDraft) -> tuple[str, str, str]:
    """Role, value, and the reason that applies if the argument turns out to have no hint."""
    off = "" if config.triton.divisible_by_16 else "the option triton.divisible_by_16 is off"
    if isinstance(arg, common.TensorArg):
        name = graph.tensor_name(arg.buffer)
        if triton_utils.should_unwrap_unspec_arg(arg.buffer):
            return "scalar", name, "a 0-d CPU tensor is passed by value"
        return "pointer", name, off or _why_unaligned(arg, name)
    if isinstance(arg, common.SizeArg):
        if arg.expr is None:
            return "constexpr", "None", ""
        if isinstance(arg.expr, (bool, float)) or not sympy.sympify(arg.expr).is_integer:
            return "scalar", str(arg.expr), "it is no integer"
        size = sizes.show(arg.expr)
        if arg.name.startswith("load_seed_offset"):
            return "size", size, "seed offsets go without, so that kernels that differ only in them are shared"
        return "size", size, off or f"{size} {sizes.not_a_multiple(arg.expr, 16)}"
    if isinstance(arg, common.WorkspaceArg):
        return "workspace", f"{sizes.show(arg.count)} elements, {arg.zero_mode.name.lower()}", off
    if isinstance(arg, common.TMADescriptorArg):
        return "descriptor", "", "a TMA descriptor carries its own alignment"
    return "constexpr", "", ""


def _why_unaligned(arg: Any, name: str) -> str:
    offset = arg.offset
    if offset == 0 and arg.buffer in V.graph.graph_inputs:
        placeholders = V.graph.module.graph.find_nodes(op="placeholder")
        value = next((node.meta.get("val") for node in placeholders if node.name == arg.buffer), None)
        start = value.storage_offset() if value is not None else 0
        offset = start if isinstance(start, int) else start.node.expr
    elif offset == 0 and (buffer := V.graph.try_get_buffer(arg.buffer)) is not None and buffer.has_tensor_output():
        layout = buffer.get_layout()  # a slice of a concatenation is written in place, and owns no memory
        offset = layout.view.get_layout().offset if isinstance(layout, ir.NonOwningLayout) else 0
    if offset == 0:
        return f"{name} comes from an op whose result may not be aligned"
    start = offset * arg.dtype.itemsize
    return f"{name} is a view at offset {sizes.show(offset)}, and {start} bytes {sizes.not_a_multiple(start, 16)}"
