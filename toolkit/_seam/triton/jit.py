"""Hand-written `@triton.jit` kernels: their decorators, their text, and how a launch specialises them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import autotuner, jit

from toolkit._seam.triton.driver import current_target
from toolkit.errors import ToolkitError
from toolkit.records.target import Target
from toolkit.records.tuning import Config
from toolkit.triton_configs import as_config


def is_kernel(thing: Any) -> bool:
    """Whether this is a `@triton.jit` function, bare or under `triton.autotune` or `triton.heuristics`."""
    return isinstance(thing, (jit.JITFunction, autotuner.Autotuner, autotuner.Heuristics))


def is_gluon(kernel: Any) -> bool:
    """Whether `kernel` is `@gluon.jit`, with or without an autotuner on top."""
    while isinstance(kernel, jit.KernelInterface) and not isinstance(kernel, jit.JITFunction):
        kernel = kernel.fn
    return isinstance(kernel, jit.JITFunction) and kernel.is_gluon()


def refuse_gluon(kernel: Any, why: str) -> None:
    """Raise if `kernel` is written in Gluon."""
    if is_gluon(kernel):
        raise ToolkitError(
            f"{getattr(kernel, 'base_fn', kernel).__name__} is a Gluon kernel, {why}. "
            "tk.inspect takes it alone, with grid=, or in a function under torch.compiler.disable."
        )


@dataclass
class Decorated:
    """A kernel with what `triton.autotune` and `triton.heuristics` around it said."""

    function: Any
    configs: list[dict[str, Any]] = field(default_factory=list)
    heuristics: list[tuple[str, Callable[[dict[str, Any]], Any]]] = field(default_factory=list)
    zeroed: list[str] = field(default_factory=list)
    prune: Callable[..., Sequence[Any]] | None = None

    def pruned(self, configs: list[Config], arguments: dict[str, Any], keywords: dict[str, Any]) -> list[Config]:
        """What the list's own `early_config_prune` keeps."""
        if self.prune is None:
            return configs
        return [config_values(kept) for kept in self.prune([*map(as_config, configs)], arguments, **keywords)]


def undecorate(kernel: Any) -> Decorated:
    refuse_gluon(kernel, "which tk.tune cannot compile")
    found = Decorated(kernel)
    while not isinstance(layer := found.function, jit.JITFunction):
        if isinstance(layer, autotuner.Heuristics):
            found.heuristics += layer.values.items()
        elif layer.user_defined_pre_hook or layer.user_defined_post_hook:
            raise _hook_refused("This triton.autotune has a pre_hook or post_hook")
        else:
            found.configs = [config_values(config) for config in layer.configs]
            found.zeroed, found.prune = list(layer.reset_to_zero), layer.early_config_prune
        found.function = layer.fn
    return found


def config_values(config: Any) -> dict[str, Any]:
    """A triton.Config, or a dict already, as a dict."""
    if not isinstance(config, triton.Config):
        return config
    if config.pre_hook is not None:
        raise _hook_refused(f"The config {config.kwargs} has a pre_hook")
    return {name: value for name, value in config.all_kwargs().items() if (name, value) != ("num_ctas", 1)}


def _hook_refused(what: str) -> ToolkitError:
    return ToolkitError(
        f"{what}, which cannot run where trials do, nor be saved with a winner. Remove it: arguments are restored "
        "before every launch, and reset_to_zero is honoured."
    )


def option_names(target: Target) -> set[str]:
    """What a launch on this GPU takes beside the kernel's own parameters."""
    return set(vars(triton.compiler.make_backend(_gpu_target(target)).parse_options({})))


def _gpu_target(target: Target) -> Any:
    return GPUTarget("hip" if target.is_amd else "cuda", target.arch, target.warp_size)


def python_function(value: Any) -> Any:
    """The function under `@triton.jit` or `@triton.constexpr_function`. None for any other value."""
    return value.fn if isinstance(value, jit.JITCallable) else None


def definition(function: Any) -> tuple[str, str, dict[str, Any]]:
    """Such a function's decorator as text, its source, and the globals that it can see."""
    decorator = "triton.constexpr_function"
    if isinstance(function, jit.JITFunction):
        flags = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
        decorator = f"triton.jit({', '.join(f'{flag}={getattr(function, flag)!r}' for flag in flags)})"
    local = {*function.fn.__code__.co_varnames}
    return decorator, function.src, {k: v for k, v in function.get_capture_scope().items() if k not in local}


class Specialisation(NamedTuple):
    """What Triton's JIT makes of a launch. `given` has the keywords that are no parameters of the kernel."""

    arguments: dict[str, Any]
    given: dict[str, Any]
    options: Any
    signature: dict[str, Any]
    constants: dict[tuple[int, ...], Any]
    hints: dict[tuple[int, ...], Any]


def specialise(
    kernel: Any, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], settings: Mapping[str, Any]
) -> Specialisation:
    """Bind a launch's arguments with Triton's own binder. `settings` are the keywords that may be options."""
    backend = triton.compiler.make_backend(target)
    bound, special, given = jit.create_function_from_signature(kernel.signature, kernel.params, backend)(
        *args, **kwargs
    )
    return Specialisation(bound, given, *kernel._pack_args(backend, dict(settings), bound, special, given))


def compile_for(kernel: Any, target: Target, kwargs: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """Triton's CompiledKernel, specialised as a launch with these keywords would be. Needs no GPU."""
    gpu, debug = _gpu_target(target), {"debug": bool(kernel.debug)}
    with current_target(gpu):
        found = specialise(kernel, gpu, (), {**debug, **kwargs}, {**debug, **settings})
        source = triton.compiler.ASTSource(kernel, found.signature, found.constants, found.hints)
        return triton.compile(source, target=gpu, options=vars(found.options))


def source_class(function: Any) -> Any:
    """What hands a kernel to the front end of its own language."""
    if is_gluon(function):
        return import_module("triton.experimental.gluon._runtime").GluonASTSource
    return triton.compiler.ASTSource
