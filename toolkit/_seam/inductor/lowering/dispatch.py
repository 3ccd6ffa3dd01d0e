"""Registering an op with the dispatcher, autograd and functorch, and getting its errors out of the compiler whole."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import ShortenTraceback, Unsupported
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from toolkit._seam.dynamo import frames
from toolkit.errors import ToolkitError

NAMESPACE = "toolkit"
Tensors = Sequence[torch.Tensor | None]


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library(NAMESPACE, "FRAGMENT")  # kept for good: a compiled graph may name any of its ops


def define(
    name: str, signature: str, eager: Callable[..., Any], fake: Callable[..., Any], vmap: Callable[..., Any]
) -> Any:
    """Register `toolkit::name` and return its overload."""
    library = _library()
    library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(getattr(torch.ops, NAMESPACE), name).default
    library.impl(name, torch.compiler.disable(eager), "CompositeExplicitAutograd")
    torch.library.register_fake(overload, _breaking_the_graph(fake), lib=library)
    torch.library.register_vmap(overload, torch.compiler.disable(vmap), lib=library)
    return overload


def define_for_subclass(overload: Any, subclass: type, run: Callable[..., Any]) -> None:
    """Make `run(*args)` the form of an op for a tensor subclass."""
    torch.library.register_torch_dispatch(
        overload, subclass, lambda _, op, types, args, kwargs: run(*args), lib=_library()
    )


def define_derivatives(
    overload: Any,
    backward: Callable[[Sequence[Any], Tensors, Sequence[bool]], Tensors],
    jvp: Callable[[Sequence[Any], Tensors, Sequence[Any]], Tensors],
) -> None:
    """Give an op `backward(args, grads, needed)` and `jvp(args, tangents, outputs' shapes and dtypes)`.

    `torch.library.register_autograd` has no forward mode and fails under `torch.func`. A single-level function
    does what ATen's own autograd kernels do: it records on the tensors at hand and leaves the rest to redispatch.
    """
    returns_list = str(overload._schema.returns[0].type).startswith("List")

    def below_autograd(keys: Any, args: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return overload.redispatch(keys & torch._C._after_autograd_keyset, *args)

    def forward(ctx: Any, state: tuple[Any, bool, bool], *args: Any) -> Any:
        keys, grad_mode, forward_mode = state
        # apply() switches both modes off, but an outer torch.func transform has yet to record this call.
        with torch.set_grad_enabled(grad_mode), forward_ad._set_fwd_grad_enabled(forward_mode):
            result = below_autograd(keys, args)
        outputs = tuple(result) if isinstance(result, (tuple, list)) else (result,)
        tensors = [arg if isinstance(arg, torch.Tensor) else None for arg in args]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.scalars = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
        ctx.outputs = [(output.shape, output.dtype) for output in outputs]
        ctx.set_materialize_grads(False)
        return outputs

    def saved(ctx: Any) -> list[Any]:
        return [scalar if t is None else t for t, scalar in zip(ctx.saved_tensors, ctx.scalars, strict=True)]

    methods = {
        "forward": forward,
        "backward": lambda ctx, *grads: (None, *backward(saved(ctx), grads, ctx.needs_input_grad[1:])),
        "jvp": lambda ctx, _, *tangents: tuple(_breaking_the_graph(jvp)(saved(ctx), tangents, ctx.outputs)),
    }
    function: Any = type(overload._opname, (_SingleLevelFunction,), {k: staticmethod(f) for k, f in methods.items()})

    def kernel(keys: Any, *args: Any) -> Any:
        # Only apply() can tell whether an argument has a tangent: a graph enters a dual level unseen by Python.
        with enable_single_level_autograd_function():
            outputs = function.apply((keys, torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()), *args)
        return list(outputs) if returns_list else outputs if len(outputs) > 1 else outputs[0]

    _library().impl(overload._opname, torch.compiler.disable(kernel), "Autograd", with_keyset=True)


class Handle(CustomOpDef):
    """A callable that torch takes for a custom op, as in `torch.library.opcheck`, and that has code of its own.

    Dynamo keeps compiled frames, and counts recompiles, by code object. It would wrap any other callable object in
    one function that all of them share.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(type(cls.__name__, (cls,), {"__doc__": cls.__doc__, "__module__": cls.__module__}))

    def __init__(self, name: str) -> None:
        type(self).__call__ = frames.with_own_code(type(self).__call__, name)  # type: ignore[method-assign]

    def point_at(self, overload: Any) -> None:
        """Make this the handle of `overload`."""
        self._opoverload = self.overload = overload
        self._namespace, self._name = overload.namespace, overload._opname
        # These two are on the class, where functools.wraps does not copy them from.
        type(self)._torchdynamo_orig_callable = self.__call__  # type: ignore[attr-defined]
        type(self)._torchdynamo_wrapper_id = id(self)  # type: ignore[attr-defined]

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ToolkitError(
            f"{self._name} takes all its forms from its definition. Edit that, or use its register_backward."
        )

    register_kernel = register_fake = register_autograd = register_vmap = register_autocast = _refuse
    register_torch_dispatch = set_kernel_enabled = _refuse


def schema_of(overload: Any) -> str:
    """An op's schema, as the dispatcher has it."""
    return str(overload._schema)


def qualified_name(function: Any) -> str:
    """The full name of an op, or nothing for another callable."""
    return str(function) if isinstance(function, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)) else ""


class CompileError(ToolkitError, ShortenTraceback):
    """A toolkit error during compilation. Its second base makes Inductor and Dynamo pass it on unwrapped."""

    def __init__(self, message: str) -> None:
        ShortenTraceback.__init__(self, message, first_useful_frame=None)
        self._message = message

    def __str__(self) -> str:
        return self._message  # FX and Dynamo append a graph dump and debugging advice to `args`

    def remove_dynamo_frames(self) -> Any:
        return self.with_traceback(None)

    def __reduce__(self) -> Any:
        return ToolkitError, (self._message,)


class TraceError(ToolkitError, Unsupported):
    """A toolkit error while Dynamo traces. Dynamo breaks the graph, so that the eager op raises the error itself."""

    def __reduce__(self) -> Any:
        return ToolkitError, self.args


def _breaking_the_graph(fake: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any) -> Any:
        try:
            return fake(*args)
        except ToolkitError as error:
            if not frames.dynamo_is_tracing():
                raise
            message = str(error)
        raise TraceError(message)

    return wrapper


class _Escape(Exception):
    """Inductor wraps whatever a lowering raises in a dump of its arguments. It formats the error first."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message, self.escaped = message, False

    def __str__(self) -> str:
        if self.escaped:
            return self.message
        self.escaped = True
        raise CompileError(self.message) from None


def with_short_errors(lower: Callable[..., Any]) -> Callable[..., Any]:
    """`lower`, with its toolkit errors reaching the caller of the compiled function as they are."""

    @functools.wraps(lower)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return lower(*args, **kwargs)
        except ToolkitError as error:
            message = str(error)
        raise _Escape(message)

    return wrapper


@contextlib.contextmanager
def outside_any_trace() -> Iterator[None]:
    """Make and read real tensors, whatever is tracing the caller."""
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch._C.DisableTorchFunction(),
    ):
        yield
