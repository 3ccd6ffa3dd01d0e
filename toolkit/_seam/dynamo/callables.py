"""What `torch.compile` returns: taking it apart, and passing for it."""

import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dynamo import eval_frame

_wrappers = itertools.count()


class CompileSettings(NamedTuple):
    """What `torch.compile` was given. `backend` is None for Inductor."""

    original: Any
    options: dict[str, Any]
    dynamic: bool | None
    fullgraph: bool | None
    backend: Any


def settings_of(fn: Any) -> CompileSettings | None:
    """None for a callable that is not compiled."""
    wrapper: Any
    if isinstance(fn, eval_frame.OptimizedModule):
        wrapper, original = fn, fn._orig_mod
    elif isinstance(fn, torch.nn.Module):  # module.compile() works in place
        wrapper, original = fn._compiled_call_impl, fn
    else:
        wrapper = fn.__func__ if isinstance(fn, types.MethodType) else fn
        if getattr(wrapper, "_torchdynamo_wrapper_id", None) != id(wrapper):  # a decorator on top copies attributes
            return None
        original = wrapper._torchdynamo_orig_callable
        original = types.MethodType(original, fn.__self__) if wrapper is not fn else original
    if not hasattr(wrapper, "get_compiler_config"):  # `torch.compiler.disable` wraps in the same way
        return None
    return settings_in(inspect.getclosurevars(wrapper.get_compiler_config).nonlocals["self"], original)


def settings_in(context: Any, original: Any) -> CompileSettings:
    """From the context in which Dynamo runs a compiled callable."""
    backend, fullgraph = eval_frame.innermost_backend(context.callback), context.fullgraph or None
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return CompileSettings(original, dict(backend.config), context._dynamic, fullgraph, None)
    return CompileSettings(original, {}, context._dynamic, fullgraph, backend)


def without_own_compilation(fn: Any) -> Any:
    """What to compile in the place of a module that has been compiled in place."""
    return fn._call_impl if isinstance(fn, torch.nn.Module) and fn._compiled_call_impl is not None else fn


def with_own_code(fn: Any, name: str = "") -> Callable[..., Any]:
    """A function that does what `fn` does, and shares no code object with it. `name` renames a function's code."""
    target = without_own_compilation(fn)

    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    if isinstance(fn, types.FunctionType) and not eval_frame.trace_rules.check(fn):
        plain, name = fn, name or fn.__code__.co_name
    else:  # Dynamo remembers the sizes that it has seen by the code's name
        plain, name = call, f"call_{next(_wrappers)}"  # type: ignore[assignment]
    code = plain.__code__.replace(co_name=name)
    twin = types.FunctionType(code, plain.__globals__, name, plain.__defaults__, plain.__closure__)
    twin.__kwdefaults__ = plain.__kwdefaults__
    return twin


class ModuleWrapper(eval_frame.OptimizedModule):
    """Libraries know a compiled module by this base class, and find the original in it."""

    @classmethod
    def around(cls, module: torch.nn.Module, forward: Callable[..., Any]) -> Any:
        wrapper = cls(module, eval_frame.DisableContext())
        wrapper.forward = forward
        return wrapper

    def __bool__(self) -> bool:
        return True  # Dynamo asks, and the base class's `__len__` raises for most modules
