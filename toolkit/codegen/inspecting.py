"""`tk.inspect`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.function import BackwardCFunction

from toolkit import machine
from toolkit.codegen.compilation import Compilation, Graph
from toolkit.compiler.call import Call, backward_nodes, differentiable, run_backward
from toolkit.compiler.plan import Plan
from toolkit.errors import NOTHING_COMPILED, ToolkitError
from toolkit.processes.failures import CompileFailed, shorten
from toolkit.records.compilation import CompilationRecord
from toolkit.records.target import Target, lookup

if TYPE_CHECKING:  # these need Triton, which reading a saved compilation must not
    from toolkit.codegen.recording import Recorder
    from toolkit.compiler.places import Where


def inspect(
    fn: Callable[..., Any],
    /,
    *args: Any,
    target: str | Target | Mapping[str, Any] | None = None,
    backward: bool = False,
    dynamic: bool | None = False,
    options: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **more: Any,
) -> Compilation:
    """Everything that a call of `fn` compiles to: graphs, kernels, binaries and findings.

    `target` names or describes a GPU, which need not be here, or is "cpu"; None is the arguments' own device.
    `options` are Inductor's, and may hold "mode". `fn` is a function, a module, one that is compiled already, or a
    `@triton.jit` kernel with `grid=` and its constants as keywords. `kwargs` and other keywords go to `fn`.
    Tensors and caches are left as they were.

    >>> c = tk.inspect(lambda x: x.softmax(-1), torch.randn(64, 4096), target="h100")
    >>> c.kernels[0].ptx.grep("ld.global")
    """
    machine.require("tk.inspect", "torch", "triton", "compiler")
    from toolkit._seam.triton.jit import is_kernel
    from toolkit.compiler.callables import name_of

    call = Call.of(fn, args, kwargs, more, backward)
    if is_kernel(fn):
        if backward or options or "grid" not in call.kwargs:
            raise ToolkitError(
                "A Triton kernel needs grid=, and takes no backward or options: inspect(k, x, grid=(8,))."
            )
        call = replace(call, fn=partial(_launch, fn), needs_compiling=False)
    elif not callable(fn):
        raise ToolkitError(f"inspect needs a function, a module or a Triton kernel, not a {type(fn).__name__}.")
    return _Inspection(call, name_of(fn), options, dynamic, is_kernel=is_kernel(fn)).on(target)


def _launch(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    kernel.run(*args, warmup=False, **kwargs)


def inspect_block(
    run: Callable[[], Any],
    name: str,
    inputs: Any = (),
    target: str | Target | Mapping[str, Any] | None = None,
    backward: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Compilation:
    """Whatever `run()` itself compiles or launches. `inputs` are the tensors and modules that it works on.

    With no target it runs for real in this process, and its effects stay. With one it runs in a child.
    """
    machine.require("tk.inspect", "torch", "triton", "compiler")
    call = Call(lambda inputs: run(), (inputs,), backward=backward, needs_compiling=False)
    return _Inspection(call, name, options, dynamic=False, is_block=True).on(target)


@dataclass(frozen=True)
class _Inspection:
    """One call to inspect, for any target."""

    call: Call
    name: str
    options: Mapping[str, Any] | None
    dynamic: bool | None
    is_kernel: bool = False
    is_block: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.call.backward, bool) or not isinstance(self.dynamic, (bool, type(None))):
            raise ToolkitError("backward is True or False, and dynamic is True, False or None.")

    def on(self, target: Any) -> Compilation:
        return Compilation(self.record(self._place(target)), again=self.on)

    def _place(self, target: Any) -> "Where":
        from toolkit.compiler.places import Cpu, FakeGpu, OwnDevice

        devices = {tensor.device for tensor in self.call.tensors}
        kinds = {device.type for device in devices}
        if foreign := kinds - {"cpu", "cuda", "meta"}:
            raise ToolkitError(f"inspect takes CPU, CUDA and meta tensors, not {min(foreign)}. Move them to one.")
        own_gpu = next((device for device in sorted(devices, key=str) if device.type == "cuda"), None)
        if isinstance(target, str) and target.lower() == "cpu":
            if own_gpu or self.is_kernel:
                raise ToolkitError('target="cpu" generates C++ from CPU or meta tensors. Move them, or name a GPU.')
            return Cpu(torch.get_num_threads())
        if target is not None:
            return FakeGpu(lookup(target))
        if not self.is_block and (self.is_kernel or "meta" in kinds):
            machine.require("With no target=, this call", "gpu", otherwise='Name a GPU: target="h100".')
            return FakeGpu(machine.target_of(own_gpu))
        if own_gpu or (torch.cuda.is_initialized() and not devices):
            return OwnDevice(own_gpu or torch.device("cuda", torch.cuda.current_device()), undo=not self.is_block)
        return OwnDevice(torch.device("cpu"), undo=False) if self.is_block else Cpu(torch.get_num_threads())

    def record(self, where: "Where") -> CompilationRecord:
        from toolkit.codegen.recording import Recorder
        from toolkit.compiler.compiling import compile, plan_for_tool
        from toolkit.compiler.places import InChild

        call, plan = self.call, plan_for_tool(self.call.fn, self.options, self.dynamic)
        recorder = Recorder(runs_kernels=not isinstance(where, InChild), backward=call.backward, fn=call.fn)

        def run(compiled: Any) -> CompilationRecord:
            try:
                self._finish_backward(compiled(*call.args, **call.kwargs), recorder)
            except Exception as error:
                if isinstance(short := shorten(error), CompileFailed):
                    short.keep([Graph(graph, []) for graph in recorder.graphs_so_far()])
                raise short from None
            return self._record(recorder, plan, _target_of(where, recorder))

        return compile(call, plan, where, [recorder], run)

    def _finish_backward(self, outputs: Any, recorder: "Recorder") -> None:
        """A training step has called `.backward()` itself, and a child has compiled its backward graphs already."""
        if not self.call.backward or any(draft.ran and draft.direction == "backward" for draft in recorder.graphs):
            return
        nodes = backward_nodes(differentiable(outputs), self.call.tensors)
        # Only an autograd.Function outside those graphs can launch anything more.
        custom = any("CompiledFunction" not in node.name() and isinstance(node, BackwardCFunction) for node in nodes)
        if recorder.runs_kernels or custom:
            run_backward(outputs, self.call.tensors)

    def _record(self, recorder: "Recorder", plan: Plan, target: Target | None) -> CompilationRecord:
        settings = {"backward": self.call.backward, "dynamic": self.dynamic, **plan.options}
        record = recorder.compilation(self.name, target, settings)
        if not record.graphs and not record.kernels and not record.graph_breaks:
            raise ToolkitError(NOTHING_COMPILED)
        return record


def _target_of(where: Any, recorder: "Recorder") -> Target | None:
    """The GPU that the kernels are for. A block on CPU tensors may still have launched some on this machine's."""
    if not recorder.runs_kernels:
        return getattr(where, "target", None)
    if where.device.type == "cuda":
        return machine.target_of(where.device)
    return machine.target_of() if recorder.has_triton else None
