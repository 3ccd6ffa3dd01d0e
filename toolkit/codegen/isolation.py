"""Compile and run for a card that is not here, in a child process.

>>> names = []
>>> run_for_target(fn, (x,), "h100", lambda kernel, args: names.append(kernel.fn.__name__), finish=lambda run: names)
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from toolkit import machine
from toolkit.codegen.children import ask_parent, isolated, isolated_map
from toolkit.codegen.failures import ChildCrashed, CompileFailed
from toolkit.records.target import Target, lookup

__all__ = ["ChildCrashed", "CompileFailed", "Run", "isolated", "isolated_map", "on_target", "run_for_target"]

T = TypeVar("T")
LaunchHook = Callable[[Any, tuple[Any, ...]], None]


@dataclass(frozen=True)
class Run:
    """What `fn` returned, and after a backward pass, a gradient (or None) for each tensor among the arguments."""

    outputs: Any
    gradients: tuple[torch.Tensor | None, ...] = ()


def on_target(
    target: str | Target | Mapping[str, Any],
    work: Callable[[], T],
    *,
    on_launch: LaunchHook | None = None,
    inputs: Any = (),
    timeout_s: float | None = None,
) -> T:
    """`work()` in a child where torch.compile takes CPU, meta and CUDA tensors to be on `target`.

    The generated wrappers run on CPU tensors, and call `on_launch(kernel, args)` in place of each launch, with
    Inductor's CachingAutotuner. `inputs` (tensors and modules, nested at will) says whether the run is on meta
    tensors, and which tensors stay on the host: CPU tensors beside CUDA ones, and 0-d CPU tensors beside meta ones.
    """
    card = lookup(target)
    machine.require(f"Generating kernels for {card}", "torch", "triton")
    from toolkit._seam.inspect import compiling, launches, mirror, patching, placement, pretend, stand_in_ops

    pretend.prepare()
    tensors = compiling.tensors_with_state(inputs)
    devices = {tensor.device.type for tensor in tensors}
    on_card = mirror.Mirror()

    def in_child() -> T:
        for tensor in tensors:
            if "cuda" in devices or ("meta" in devices and tensor.ndim == 0):
                placement.keep_on_host(tensor)
        pretend.pretend(card)
        if "cuda" not in devices:
            placement.trace_devices_as(patching.Patches(), {"cpu", *devices})
        on_card.move_to_host(ask_parent)
        compiling.start_afresh()
        mode = stand_in_ops.StandInOps("meta" if "meta" in devices else "cpu", on_card.fetch)
        launches.redirect_launches(patching.Patches(), mode, on_launch or (lambda kernel, args: None))
        with mode:
            return work()

    return isolated(in_child, timeout_s=timeout_s, serve=on_card.read)


def run_for_target(
    fn: Callable[..., Any],
    args: Sequence[Any],
    target: str | Target | Mapping[str, Any],
    on_launch: LaunchHook,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    dynamic: bool | None = False,
    options: Mapping[str, Any] | None = None,
    finish: Callable[[Run], Any] = lambda run: run,
) -> Any:
    """Compile `fn` for `target` and call it through `on_target`. Returns `finish(run)`, which runs in the child."""

    def work() -> Any:
        from toolkit._seam.inspect import compiling, patching

        outputs = compiling.compiled(patching.Patches(), fn, dynamic, options)(*args, **(kwargs or {}))
        tensors = compiling.tensors_with_state(args, kwargs)
        found = {id(t): grad for t, grad in compiling.run_backward(outputs, tensors)} if backward else {}
        return finish(Run(outputs, tuple(found.get(id(t)) for t in tensors) if backward else ()))

    return on_target(target, work, on_launch=on_launch, inputs=(fn, args, kwargs))
