"""What `torch.library` cannot give an op: forward-mode autograd, and a callable that Dynamo treats as a function."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from toolkit._seam.dynamo.callables import with_own_code


def autograd_kernel(
    overload: Any, setup_context: Callable[..., Any], backward: Callable[..., Any], jvp: Callable[..., Any]
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """The Autograd key's `kernel(keyset, *args)`, from `setup_context(ctx, args, outputs)`,
    `backward(ctx, grads, needed)` and `jvp(ctx, tangents)`.

    `torch.library.register_autograd` has no forward mode and fails under `torch.func`. A single-level function
    does what ATen's own autograd kernels do: it records on the tensors at hand and leaves the rest to redispatch.
    """

    def forward(ctx: Any, state: tuple[Any, bool, bool], *args: Any) -> Any:
        keys, grad_mode, forward_mode = state
        # apply() switches both modes off, but an outer torch.func transform has yet to record this call.
        with (
            torch.set_grad_enabled(grad_mode),
            forward_ad._set_fwd_grad_enabled(forward_mode),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            result = overload.redispatch(keys & torch._C._after_autograd_keyset, *args)
        outputs = tuple(result) if isinstance(result, (tuple, list)) else (result,)
        setup_context(ctx, args, outputs)
        return outputs

    methods = {
        "forward": forward,
        "backward": lambda ctx, *grads: (None, *backward(ctx, grads, ctx.needs_input_grad[1:])),
        "jvp": lambda ctx, _, *tangents: tuple(jvp(ctx, tangents)),
    }
    function: Any = type(overload._opname, (_SingleLevelFunction,), {k: staticmethod(f) for k, f in methods.items()})

    def kernel(keys: Any, *args: Any) -> Any:
        # Only apply() can tell whether an argument has a tangent: a graph enters a dual level unseen by Python.
        with enable_single_level_autograd_function():
            return function.apply((keys, torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()), *args)

    return kernel


class Handle(CustomOpDef):
    """A callable that torch takes for a custom op, as in `torch.library.opcheck`, and that has code of its own.

    Dynamo keeps compiled frames, and counts recompiles, by code object. It would wrap any other callable object in
    one function that all of them share.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(type(cls.__name__, (cls,), {"__doc__": cls.__doc__, "__module__": cls.__module__}))

    def __init__(self, name: str) -> None:
        type(self).__call__ = with_own_code(type(self).__call__, name)  # type: ignore[method-assign]

    def point_at(self, overload: Any) -> None:
        """Make this the handle of `overload`."""
        self._opoverload = self.overload = overload
        self._namespace, self._name = overload.namespace, overload._opname
        # These two are on the class, where functools.wraps does not copy them from.
        type(self)._torchdynamo_orig_callable = self.__call__  # type: ignore[attr-defined]
        type(self)._torchdynamo_wrapper_id = id(self)  # type: ignore[attr-defined]


@contextlib.contextmanager
def outside_any_trace() -> Iterator[None]:
    """Make and read real tensors, whatever is tracing the caller."""
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch._C.DisableTorchFunction(),
    ):
        yield
