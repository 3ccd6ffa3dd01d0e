"""Running calls on Dynamo's fake tensors, and seeing what reaches the dispatcher."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from toolkit.patching import Patches


def _innermost(tensor: Any) -> Any:
    while True:
        if _functorch.is_functorch_wrapped_tensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        elif is_traceable_wrapper_subclass(tensor):
            tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        else:
            return tensor


def storage(tensor: torch.Tensor) -> Hashable:
    """What is equal for two fake tensors if they share memory."""
    tensor = _innermost(tensor)
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def hint(number: Any) -> Any:
    """What a symbolic number is in the call being compiled, or None if that depends on data."""
    return number.node.hint if isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)) else number


def expression(number: Any) -> Any:
    """The sympy expression of a symbolic integer. Any other number stands for itself."""
    return number.node.expr if isinstance(number, torch.SymInt) else number


def only_logs(node: Node) -> bool:
    """A module that is made inside the compiled code, as in `nn.Softmax(-1)(x)`, leaves such a node."""
    return node.target is torch._C._log_api_usage_once


def autocasts_after(node: Node, before: tuple[Node, ...]) -> tuple[Node, ...]:
    """The autocast regions of the graph that are open after `node`, given those that were open before it."""
    if node.target is _enter_autocast:
        return (*before, node)
    return tuple(each for each in before if node.target is not _exit_autocast or each is not node.args[0])


@contextlib.contextmanager
def mode_of(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Compute in the fake mode of these tensors. Sizes that depend on data leave no trace in their graph."""
    fakes = [tensor for tensor in map(_innermost, tensors) if isinstance(tensor, FakeTensor)]
    mode = fakes[0].fake_mode if fakes else detect_fake_mode() or torch._subclasses.FakeTensorMode()
    no_symbols = contextlib.nullcontext() if mode.shape_env is None else mode.shape_env.ignore_fresh_unbacked_symbols()
    with mode, enable_python_dispatcher(), no_symbols, Patches() as patches:
        if (context := TracingContext.try_get()) is not None:  # higher-order ops look there, and a backend has its own
            patches.set(context, fake_mode=mode)
        yield


class OpWatcher(TorchDispatchMode):
    """Calls `on_op(overload, all its arguments by name, those that it writes to, its result)` after each op."""

    def __init__(self, on_op: Callable[[Any, dict[str, Any], list[Any], Any], None]) -> None:
        super().__init__()
        self.on_op = on_op

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace != "prim":
            values = {argument.name: argument.default_value for argument in func._schema.arguments}
            values |= dict(zip(values, args, strict=False)) | (kwargs or {})
            # SchemaInfo knows what schemas leave out, such as that batch_norm writes its statistics when it trains.
            info = torch._C._SchemaInfo(func._schema)
            info.add_argument_values({name: value for name, value in values.items() if isinstance(value, bool)})
            self.on_op(func, values, [value for name, value in values.items() if info.is_mutable(name)], result)
        return result
