"""`tk.emulate`: a function's GPU kernels, generated for a target and run on the CPU."""

import contextlib
import gc
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit import machine
from toolkit._seam.tensors import dense_tensors, map_tensors
from toolkit.compiler.call import Call, gradient_leaves, tensors_with_state
from toolkit.compiler.plan import Plan
from toolkit.emulator import state
from toolkit.emulator.errors import EmulationError
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.memory import storage_bytes
from toolkit.processes import transport
from toolkit.records.target import Target, lookup


def emulate(
    fn: Any,
    /,
    *args: Any,
    target: str | Target | Mapping[str, Any] | None = None,
    config: Any = None,
    backward: bool = False,
    dynamic: bool | None = False,
    options: Mapping[str, Any] | None = None,
    grid: Any = None,
    bounds: str = "tensor",
    kwargs: Mapping[str, Any] | None = None,
    **more: Any,
) -> Any:
    """Run the Triton kernels that `torch.compile(fn)` would launch on `target`, on the CPU. Returns `fn`'s outputs.

    The outputs are differentiable, through the emulated backward kernels. `backward=True` runs those at once, seeded
    with ones, and fills `.grad`. An access outside a tensor raises; with `bounds="warn"`, a load only warns.
    `config` is `{"XBLOCK": 64}` for every kernel that has that setting, such dicts by kernel name, the number of one of
    Inductor's candidates, or a function of a kernel's name and candidates. With `grid=`, `fn` is a `@triton.jit`
    kernel. `kwargs` and other keywords go to `fn`. The default `target` is an H100, or the GPU that `fn` was tuned on.

    >>> y = tk.emulate(lambda x: x.softmax(-1), x, target="h100", config={"XBLOCK": 2})
    """
    machine.require("tk.emulate", "torch", "triton")
    from toolkit._seam.triton.interpreter import binding
    from toolkit._seam.triton.jit import is_kernel
    from toolkit.compiler.compiling import default_target, plan_for_tool
    from toolkit.emulator import launching
    from toolkit.emulator.configs import Configs

    call, configs = Call.of(fn, args, kwargs, more, backward), Configs(config)
    gpu = default_target(fn) if target is None else lookup(target)
    if bounds not in ("tensor", "storage", "warn"):
        raise ToolkitError(
            f"bounds is {bounds!r:.40}. Use 'tensor', 'storage' to allow all of a view's storage, "
            "or 'warn' to go on after a load that is out of bounds."
        )
    if is_kernel(fn) != (grid is not None):
        raise ToolkitError("grid= goes with a @triton.jit kernel, and only with one: tk.emulate(kernel, x, grid=(4,)).")
    if grid is not None:
        if backward or not (configs.choice is None or isinstance(configs.choice, Mapping)):
            raise ToolkitError("A @triton.jit kernel has no backward pass, and its config is a dict of its settings.")
        launch = binding.of_jit(fn, grid, args, {**call.kwargs, **(configs.choice or {})}, gpu.arch)
        return launching.execute(launch, bounds)
    if not callable(fn):
        raise ToolkitError(f"A {type(fn).__name__} cannot be called. Pass a function or a module, then its arguments.")
    return _Emulation(call, plan_for_tool(fn, options, dynamic), gpu, configs, bounds).run(backward)


class _Outcome(NamedTuple):
    """What a child sends back. A fork keeps addresses, so `id` names one of the parent's tensors."""

    skeleton: bytes
    outputs: list[Tensor]
    passed_through: dict[int, int]  # position among the outputs -> id of the input that it is
    differentiable: list[bool]
    leaves: list[int]
    gradients: list[Tensor | None]
    changed: dict[int, Tensor]  # id -> the new bytes of its storage
    accumulated: dict[int, Tensor]  # id -> the .grad that a backward pass inside `fn` left
    random_state: Tensor


class _Alias(torch.autograd.Function):
    """The same memory, as a tensor that is no leaf and so may be changed in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


class _Emulation:
    """One call of `fn`. No child outlives its work, so a later backward pass runs the forward pass again."""

    def __init__(self, call: Call, plan: Plan, target: Target, configs: Any, bounds: str) -> None:
        from toolkit.compiler.callables import split

        self.call, self.plan, self.target, self.configs, self.bounds = call, plan, target, configs, bounds
        if any(tensor.is_meta for tensor in call.tensors):
            raise ToolkitError("Meta tensors have no values to compute with. Pass real ones, or use tk.inspect.")
        values = (fn := split(call.fn)[0]), call.args, call.kwargs, _captured(fn)
        self.reachable = state.reachable(*values)
        found = [*tensors_with_state(*values), *dense_tensors(self.reachable)]
        self.known = {id(t): t for t in found if t.layout == torch.strided and not t.is_meta}
        self.random_state = torch.get_rng_state()
        self.autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in ("cpu", "cuda")
        }
        self.overwritten: dict[int, Tensor] = {}
        self.digest: list[int] = []

    def run(self, backward: bool) -> Any:
        outcome = self.first = self._in_child(backward or None)
        torch.set_rng_state(outcome.random_state)
        leaves = self.leaves = self._find(outcome.leaves)
        for key in outcome.changed:
            if self.known[key].grad_fn is not None:
                raise EmulationError(
                    "The function changes an argument that has a gradient history, which tk.emulate cannot update. "
                    "Change a clone of it inside the function, and return that."
                )
            self.overwritten[key] = _memory_of(self.known[key]).to("cpu", copy=True)
        for key, data in outcome.changed.items():
            _memory_of(self.known[key]).copy_(data)
            torch.autograd.graph.increment_version(self.known[key])
        for key, gradient in outcome.accumulated.items():
            self.known[key].grad = gradient.to(self.known[key].device)
        if backward:
            pairs = [(t, g.to(t.device)) for t, g in zip(leaves, outcome.gradients, strict=True) if g is not None]
            torch.autograd.backward([t for t, _ in pairs], [grad for _, grad in pairs])
        outputs = list(_Emulated.apply(self, *leaves) if leaves and not backward else outcome.outputs)
        for position, key in outcome.passed_through.items():
            outputs[position] = self.known[key]
        return transport.join(outcome.skeleton, outputs)

    def gradients(self, seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        again = self._in_child(seeds)
        if again.leaves != self.first.leaves or _digest(again.outputs) != self.digest:
            raise EmulationError(
                "The function, or a tensor that it reads, has changed since tk.emulate ran it, so its gradient cannot "
                "be emulated any more. Call backward() before the change, or pass backward=True."
            )
        return [None if g is None else g.to(t.device) for t, g in zip(self.leaves, again.gradients, strict=True)]

    def _find(self, keys: list[int]) -> list[Tensor]:
        if set(keys) - self.known.keys():
            self.known |= {id(t): t for t in gc.get_objects() if id(t) in keys and isinstance(t, Tensor)}
        if set(keys) - self.known.keys():
            raise EmulationError(
                "The function makes a tensor that requires a gradient. Make it outside, and pass it in."
            )
        return [self.known[key] for key in keys]

    def _in_child(self, seeds: Sequence[Tensor | None] | bool | None) -> _Outcome:
        from toolkit._seam.triton.interpreter import binding
        from toolkit.compiler.compiling import compile
        from toolkit.compiler.places import FakeGpu
        from toolkit.emulator import launching
        from toolkit.emulator.observer import Launches

        launched = []

        def run(launch: binding.BoundLaunch) -> None:
            launched.append(launch.name)
            launching.execute(launch, self.bounds)

        def work(compiled: Any) -> transport.Packed:
            outcome = self._work(compiled, seeds)
            if not launched and any(t.numel() for t in outcome.outputs):
                warnings.warn("The function launches no Triton kernel, so nothing was emulated.", ToolkitWarning, 1)
            self.configs.verify(more_to_come=seeds is None and bool(outcome.leaves))
            return transport.pack(outcome)

        def on_launch(kernel: Any, args: tuple[Any, ...]) -> None:
            run(binding.of_generated(kernel, self.configs.of(kernel), args))

        return compile(self.call, self.plan, FakeGpu(self.target), [Launches(on_launch, run)], work).unpack()

    def _work(self, compiled: Any, seeds: Sequence[Tensor | None] | bool | None) -> _Outcome:
        torch.set_rng_state(self.random_state)
        for key, data in self.overwritten.items():
            _memory_of(self.known[key]).copy_(data)
        before = {key: _memory_of(t).clone() for key, t in self.known.items()}
        grads = {key: None if t.grad is None else t.grad.clone() for key, t in self.known.items() if t.is_leaf}
        stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

        def without_history(tensor: Tensor) -> Tensor:
            """The parent differentiates through what made an argument, so the child must not."""
            if tensor.grad_fn is not None and id(tensor) not in stand_ins:
                stand_ins[id(tensor)] = (leaf := tensor.detach().requires_grad_()), _Alias.apply(leaf)
            return stand_ins[id(tensor)][1] if id(tensor) in stand_ins else tensor

        with torch.set_grad_enabled(torch.is_grad_enabled() or seeds is not None), contextlib.ExitStack() as stack:
            for kind, (dtype, enabled) in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            stack.enter_context(state.warning_of_lost_attributes(self.reachable))
            args, kwargs = map_tensors(without_history, (self.call.args, self.call.kwargs))
            result = compiled(*args, **kwargs)
        skeleton, outputs = transport.split(result)
        ends = [t.grad_fn is not None and id(t) not in self.known for t in outputs]
        origins = {id(leaf): key for key, (leaf, _) in stand_ins.items()}
        leaves = gradient_leaves([t for t, end in zip(outputs, ends, strict=True) if end], [])
        if seeds is True and not leaves:
            raise ToolkitError("backward=True, but no output requires a gradient. Call .requires_grad_() on an input.")
        gradients: list[Any] = []
        if seeds is not None:
            given = [torch.ones_like(t) for t in outputs] if isinstance(seeds, bool) else seeds
            pairs = [(t, seed) for t, seed, end in zip(outputs, given, ends, strict=True) if end and seed is not None]
            gradients += torch.autograd.grad([t for t, _ in pairs], leaves, [s for _, s in pairs], allow_unused=True)
        after = {key: _memory_of(t) for key, t in self.known.items()}
        left = {key: grad for key in grads if (grad := self.known[key].grad) is not None}
        return _Outcome(
            skeleton,
            outputs,
            {i: id(t) for i, t in enumerate(outputs) if id(t) in self.known},
            ends,
            [origins.get(id(leaf), id(leaf)) for leaf in leaves],
            gradients,
            {key: data for key, data in after.items() if not torch.equal(data, before[key])},
            {key: new for key, new in left.items() if (old := grads[key]) is None or not old.equal(new)},
            torch.get_rng_state(),
        )


class _Emulated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Emulation, *leaves: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.call = call.first.outputs, call
        call.digest, call.first = _digest(outputs), call.first._replace(outputs=[], changed={})
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for t, end in zip(outputs, call.first.differentiable, strict=True) if not end))
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.gradients(seeds)


def _digest(tensors: Sequence[Tensor]) -> list[int]:
    return [hash(storage_bytes(t.clone(memory_format=torch.contiguous_format)).numpy().tobytes()) for t in tensors]


def _memory_of(tensor: Tensor) -> Tensor:
    """The bytes of a tensor's storage, or of a DTensor's shard. Any op makes a child fetch a GPU tensor's values."""
    return storage_bytes(next(dense_tensors([tensor.detach()]), tensor))


def _captured(fn: Any) -> list[Any]:
    """The closure values and globals that a plain function names."""
    if not inspect.isfunction(fn := inspect.unwrap(fn) if inspect.isfunction(fn) else fn):
        return []
    try:
        found = inspect.getclosurevars(fn)
    except ValueError:  # a closure variable that has no value yet
        return []
    return [*found.nonlocals.values(), *found.globals.values()]
