"""`tk.inspect`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from toolkit import machine
from toolkit._seam.inspect import compiling
from toolkit.codegen import failures, isolation
from toolkit.codegen.compilation import Compilation, Graph
from toolkit.errors import ToolkitError
from toolkit.records.compilation import CompilationRecord
from toolkit.records.target import Target, lookup


def inspect(
    fn: Callable[..., Any],
    /,
    *args: Any,
    target: str | Target | Mapping[str, Any] | None = None,
    backward: bool = False,
    dynamic: bool | None = False,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Compilation:
    """Everything that `fn(*args, **kwargs)` compiles to: graphs, kernels, binaries and findings.

    `target` names or describes a card, which need not be here, or is "cpu"; None is the arguments' own device.
    `options` are Inductor's, and may hold "mode". `fn` is a function, a module, one that is compiled already, or a
    `@triton.jit` kernel with `grid=` and its constants as keywords. Tensors and caches are left as they were.

    >>> c = tk.inspect(lambda x: x.softmax(-1), torch.randn(64, 4096), target="h100")
    >>> c.kernels[0].ptx.grep("ld.global")
    """
    if not callable(fn) and not compiling.is_triton_kernel(fn):
        raise ToolkitError(f"inspect needs a function, a module or a Triton kernel, not a {type(fn).__name__}.")
    call = _Call(fn, args, kwargs, backward, dynamic, compiling.check_options(options))
    if call.is_kernel and (backward or options or "grid" not in kwargs):
        raise ToolkitError("A Triton kernel needs grid=, and takes no backward or options: inspect(k, x, grid=(8,)).")
    return call.inspect(target)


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
    return _Call(run, (inputs,), {}, backward, False, compiling.check_options(options), name).inspect(target)


@dataclass(frozen=True)
class _Call:
    """`block` names code that is run as it is, with no torch.compile around it."""

    fn: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: bool
    dynamic: bool | None
    options: dict[str, Any]
    block: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.backward, bool) or not isinstance(self.dynamic, (bool, type(None))):
            raise ToolkitError("backward is True or False, and dynamic is True, False or None.")

    @property
    def tensors(self) -> list[torch.Tensor]:
        return compiling.tensors_with_state(self.fn, self.args, self.kwargs)

    @property
    def is_kernel(self) -> bool:
        return compiling.is_triton_kernel(self.fn)

    def __call__(self, patches: Any) -> Any:
        if self.block is not None:
            compiling.lay_over(patches, self.options)
            return self.fn()
        if self.is_kernel:
            return self.fn.run(*self.args, warmup=False, **self.kwargs)
        return compiling.compiled(patches, self.fn, self.dynamic, self.options)(*self.args, **self.kwargs)

    def inspect(self, target: Any) -> Compilation:
        machine.require("tk.inspect", "torch", "triton", "compiler")
        return Compilation(self._capture(target), again=self.inspect)

    def _capture(self, target: Any) -> CompilationRecord:
        devices = {tensor.device for tensor in self.tensors}
        kinds = {device.type for device in devices}
        if foreign := kinds - {"cpu", "cuda", "meta"}:
            raise ToolkitError(f"inspect takes CPU, CUDA and meta tensors, not {min(foreign)}. Move them to one.")
        own_card = next((device for device in sorted(devices, key=str) if device.type == "cuda"), None)
        if isinstance(target, str) and target.lower() == "cpu":
            if own_card or self.is_kernel:
                raise ToolkitError('target="cpu" generates C++ from CPU or meta tensors. Move them, or name a card.')
            return _for_cpu(self, "meta" in kinds)
        if target is not None:
            return _for_target(self, lookup(target))
        if self.block is None and (self.is_kernel or "meta" in kinds):
            machine.require("With no target=, this call", "gpu", otherwise='Name a card: target="h100".')
            return _for_target(self, machine.target_of(own_card))
        if own_card or (torch.cuda.is_initialized() and not devices):
            return _in_this_process(self, own_card or torch.device("cuda", torch.cuda.current_device()))
        return _for_cpu(self, from_meta=False) if self.block is None else _in_this_process(self, torch.device("cpu"))

    def run(self, capture: Any, patches: Any, finish: Callable[..., None]) -> None:
        """Make the call, then `finish` its backward pass. An error keeps the graphs up to that point."""
        try:
            finish(capture, self(patches), self.tensors, self.backward)
        except Exception as error:
            short = failures.shorten(error)
            if isinstance(short, failures.CompileFailed):
                short.keep([Graph(graph, []) for graph in capture.graphs_so_far()])
            raise short from None

    def record(self, capture: Any, target: Target | None) -> CompilationRecord:
        graphs, kernels = capture.records(self.backward)
        if not graphs and not kernels and not capture.breaks:
            raise ToolkitError(
                "Nothing reached Inductor: the function computes no tensor, is compiled with another backend, "
                "or torch.compile is disabled. Pass a function that works on its tensor arguments."
            )
        settings = {"backward": self.backward, "dynamic": self.dynamic, **self.options}
        return CompilationRecord(
            self.block or _name_of(self.fn),
            machine.current_platform(target.name if target else "CPU"),
            target,
            capture.on_card,
            {
                key: str(v) if isinstance(v, (int, float, str, dict, type(None))) else _name_of(v)
                for key, v in settings.items()
            },
            graphs,
            kernels,
            tuple(capture.breaks),
            tuple(dict.fromkeys(capture.guesses)),
        )


def _name_of(fn: Any) -> str:
    fn = getattr(fn, "_orig_mod", None) or getattr(fn, "base_fn", None) or getattr(fn, "func", fn)
    return str(getattr(fn, "__name__", type(fn).__name__))


def _for_target(call: _Call, target: Target) -> CompilationRecord:
    from toolkit._seam.inspect import host, sessions

    def work() -> CompilationRecord:
        capture, patches = sessions.capture_unrun(host.active(), call.backward)
        call.run(capture, patches, sessions.finish_unrun)
        return call.record(capture, target)

    return isolation.on_target(target, work, inputs=call.tensors)


def _for_cpu(call: _Call, from_meta: bool) -> CompilationRecord:
    from toolkit._seam.inspect import patching, pretend, sessions

    threads = torch.get_num_threads()
    pretend.warm_up()

    def work() -> CompilationRecord:
        with sessions.prepare_cpu(patching.Patches(), threads, from_meta) as host:
            capture, patches = sessions.capture_unrun(host, call.backward)
            call.run(capture, patches, sessions.finish_unrun)
            return call.record(capture, None)

    return isolation.isolated(work)


def _in_this_process(call: _Call, device: torch.device) -> CompilationRecord:
    from toolkit._seam.inspect import sessions

    try:
        with sessions.capturing_on_card(device, undo=call.block is None) as (capture, patches):
            call.run(capture, patches, sessions.finish_on_card)
            if device.type == "cuda":
                return call.record(capture, machine.target_of(device))
            return call.record(capture, machine.target_of() if capture.has_triton else None)
    except Exception as error:
        raise failures.shorten(error) from None
