"""Drafting each kernel as Inductor defines it, while its symbolic sizes and its origins are still at hand."""

import re
from collections.abc import Callable
from typing import Any

import sympy
from torch._inductor import dependencies, ir
from torch._inductor.codegen import cpp, multi_kernel, triton, wrapper
from torch._inductor.codegen.common import InplacedBuffer
from torch._inductor.codegen.triton_combo_kernel import ComboKernel
from torch._inductor.select_algorithm import TritonTemplateKernel
from torch._inductor.virtualized import V

from toolkit._seam.inductor.watching import sizes
from toolkit._seam.inductor.watching.origins import Origins
from toolkit._seam.inductor.watching.signatures import Signatures
from toolkit.patching import Patches
from toolkit.records.drafts import GraphDraft, KernelDraft
from toolkit.records.kernel import Argument, Launch, MemoryAccess, outgrows_int32


class KernelWatcher:
    """Adds each kernel and launch to the graph. `describe(argument, kind, buffer, index)` makes a MemoryAccess."""

    def __init__(
        self, patches: Patches, origins: Origins, draft: Callable[[], GraphDraft], describe: Callable[..., MemoryAccess]
    ) -> None:
        self.origins, self.draft, self.describe, self.signatures = origins, draft, describe, Signatures(patches)

        @patches.around(triton.TritonKernel, "load")
        def load(original: Any, kernel: Any, name: str, index: Any) -> Any:
            value = original(kernel, name, index)
            self._note(kernel, kernel.args.input(name), "load", name, index, str(value))
            return value

        @patches.around(triton.TritonKernel, "store")
        def store(original: Any, kernel: Any, name: str, index: Any, value: Any, mode: Any = None) -> None:
            original(kernel, name, index, value, mode)
            kind = "atomic" if str(mode).startswith("atomic") else "store"
            self._note(kernel, kernel.args.output(name), kind, name, index, None)

        @patches.around(triton.TritonKernel, "store_reduction")
        def store_reduction(original: Any, kernel: Any, name: str, index: Any, value: Any) -> None:
            original(kernel, name, index, value)
            self._note(kernel, kernel.args.output(name), "store", name, index, None)

        @patches.around(triton.TritonScheduling, "define_kernel")
        def define(original: Any, scheduling: Any, source: str, nodes: Any, kernel: Any) -> str:
            name = original(scheduling, source, nodes, kernel)
            self._define_triton(name, nodes, kernel)
            return name

        @patches.around(wrapper.PythonWrapperCodegen, "define_user_defined_triton_kernel")
        def define_hand_written(original: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            node = V.graph.scheduler.current_node
            if new := self._launch(result[0], [node]):
                self.signatures.declare(new, result[1], draft())
                for name, value in node.get_nodes()[0].node.kwargs.items():
                    if isinstance(value, ir.TMADescriptor):
                        new.tensor_bytes[name] = sizes.buffer_bytes(value.tensor.get_name())
            else:  # Inductor returns the first launch's description, after it has made this one's
                meta = {**result[1], "configs": [next(reversed(self.signatures.seen.values()))[0]]}
                self.signatures.declare(later := KernelDraft([]), meta, draft())
                if outgrows_int32(later.declared.values(), (known := draft().kernels[result[0]]).declared.values()):
                    self.signatures.declare(known, meta, draft())
                    known.call = None
            return result

        @patches.around(cpp.CppScheduling, "define_kernel")
        def define_cpp(original: Any, scheduling: Any, source: str, nodes: Any, kernel_args: Any = None) -> str:
            args = kernel_args or scheduling.kernel_group.args
            name = original(scheduling, source, nodes, kernel_args)
            if new := self._launch(name, nodes):
                self._describe_cpp(new, source, nodes, args)
            return name

        @patches.around(multi_kernel.MultiKernel, "call_kernel")
        def call_one_of(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
            names = [kernel.kernel_name for kernel in group.kernels]
            for name in names:
                draft().kernels[name].alternatives = names
            return original(group, *args, **kwargs)

        @patches.around(wrapper.PythonWrapperCodegen, "generate_kernel_call")
        def call(original: Any, codegen: Any, kernel_name: str, call_args: Any, **options: Any) -> Any:
            if (kernel := draft().kernels.get(kernel_name)) and kernel.call is None:
                kernel.call = [_value(argument) for argument in call_args]
            return original(codegen, kernel_name, call_args, **options)

    def _note(self, kernel: Any, argument: str, kind: str, buffer: str, index: Any, variable: str | None) -> None:
        entry = argument, kind, buffer, index, variable, kernel.inside_reduction, self.origins.current()
        vars(kernel).setdefault("toolkit_accesses", []).append(entry)

    def _launch(self, name: str, nodes: Any, *more: Any) -> KernelDraft | None:
        """Count one more launch of a kernel. Returns its draft if this is the first."""
        parts = [part for node in nodes if not isinstance(node, type) for part in node.get_nodes()]
        origins = self.origins.behind([part.node for part in parts], *more)
        if isinstance(parts[0].node, ir.UserDefinedTritonKernel):  # Inductor counts its inputs' makers in
            origins = [origin for origin in origins if "triton_kernel" in origin.op][-1:]
        is_new = name not in self.draft().kernels
        kernel = self.draft().kernels.setdefault(name, KernelDraft(origins))
        operations = tuple(dict.fromkeys(part.get_name() for part in parts))
        kernel.launches.append(Launch(tuple(origin.node for origin in origins), operations))
        return kernel if is_new else None

    def _define_triton(self, name: str, nodes: Any, kernel: Any) -> None:
        parts = kernel.sub_kernels if isinstance(kernel, ComboKernel) else [kernel]
        variables = {k: node for part in parts for k, node in vars(part).get("toolkit_variables", {}).items()}
        new = self._launch(name, nodes, *variables.values())
        if new is None:
            return
        self.signatures.declare(new, kernel.triton_meta, self.draft())
        new.variables = {key: self.origins.known[node] for key, node in variables.items() if node in self.origins.known}
        if isinstance(kernel, TritonTemplateKernel):
            return  # a template indexes by hand, so its text says more than its epilogue's indices
        for part in parts:
            # A buffer that a later op of the same kernel overwrites in place is never stored.
            unstored = part.removed_buffers | part.inplaced_to_remove
            for argument, kind, buffer, index, variable, in_reduction, node in vars(part).get("toolkit_accesses", ()):
                if argument in new.tensor_bytes and (kind == "load" or buffer not in unstored):
                    access = self.describe(argument, kind, buffer, sizes.index_of(part, buffer, index, in_reduction))
                    new.accesses.append((access, variable, self.origins.known.get(node)))

    def _describe_cpp(self, kernel: KernelDraft, source: str, nodes: Any, args: Any) -> None:
        kernel.cpp = re.sub(r"\b(Placeholder\.)?KERNEL_NAME\b", "kernel", source).replace("#pragma CMT", "//")
        parts = [part for node in nodes for part in node.get_nodes()]
        mutated = {name for part in parts for output in part.get_outputs() for name in output.get_mutations()}
        for definition, value in zip(*args.cpp_argdefs()[:2], strict=True):
            kind, name = definition.rsplit(" ", 1)
            buffer = value.removeprefix("c_void_p(").removesuffix(".data_ptr())") if "*" in kind else None
            shown = self.draft().tensor_name(buffer) if buffer else value
            changed = name.startswith("in_out") or ("const" not in kind and buffer in mutated)
            kernel.declared[name] = Argument(name, kind, "pointer" if buffer else "size", shown, mutated=changed)
            if buffer:
                kernel.tensor_bytes[name] = sizes.buffer_bytes(buffer)
        names = args.input_buffers | args.output_buffers | args.inplace_buffers
        names |= {buffer: inner.inner_name for buffer, inner in names.items() if isinstance(inner, InplacedBuffer)}
        real = V.graph.scheduler.mutation_real_name
        for part in parts:
            for direction, deps in (("load", part.read_writes.reads), ("store", part.read_writes.writes)):
                for dep in deps:
                    argument = names.get(real.get(dep.name, dep.name))
                    if isinstance(dep, dependencies.MemoryDep) and isinstance(argument, str):
                        kernel.accesses.append((_cpp_access(argument, direction, dep), None, None))


def _cpp_access(argument: str, direction: str, dep: Any) -> MemoryAccess:
    kind: Any = "atomic" if dep.mode and direction == "store" else direction
    ranges, touched = {str(name): str(size) for name, size in dep.ranges.items()}, sizes.dependency_bytes(dep)
    return MemoryAccess(
        argument, kind, expression=str(dep.index), ranges=ranges, indirect=dep.is_indirect(), bytes=touched
    )


def _value(argument: Any) -> int | None:
    if isinstance(argument, wrapper.SymbolicCallArg):
        argument = argument.inner_expr
    if isinstance(argument, (int, sympy.Expr)) and not isinstance(argument, bool):
        return sizes.hint(argument) if sympy.sympify(argument).is_integer is not False else None
    return None
