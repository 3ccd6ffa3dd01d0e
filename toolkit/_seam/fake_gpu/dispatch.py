"""Hooks into torch's dispatcher: for the ops that name a CUDA device, and for the choice of an attention backend."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only

_attend: Callable[..., torch.Tensor] | None = None  # what stands in for the attention of CUDA tensors
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


class RedirectCuda(TorchDispatchMode):
    """Puts `device` in the place of each op's `device="cuda"`, and hands the op to `run`."""

    supports_higher_order_operators = True

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = torch.device(device)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(op, *tree_map_only(torch.device, self._redirect, (args, kwargs or {})))

    def _redirect(self, device: torch.device) -> torch.device:
        return self.device if device.type == "cuda" else device

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)


def host_device() -> torch.device:
    """Where the calling code's CUDA tensors really are."""
    return next(mode.device for mode in _get_current_dispatch_mode_stack() if isinstance(mode, RedirectCuda))


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A higher-order op has no schema, and its arguments are named by their places."""
    names = (each.name for each in op._schema.arguments) if hasattr(op, "_schema") else map(str, itertools.count())
    return dict(zip(names, args, strict=False)) | kwargs


def written_arguments(op: Any) -> set[str]:
    declared = op._schema.arguments if hasattr(op, "_schema") else ()
    return {argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write}


class RandomCall(NamedTuple):
    """A random op that a checkpoint runs twice. With `saves`, the generator's state comes before its result."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    saves: bool = False
    state: Any = None


def random_call_in(op: Any, args: Any, kwargs: Any) -> RandomCall | None:
    """What is inside one of the higher-order ops that save or set the generator's state."""
    name = op.name() if isinstance(op, torch._ops.HigherOrderOperator) else ""
    if name == "run_with_rng_state":
        return RandomCall(args[1], args[2:], dict(kwargs), state=args[0])
    if name in ("run_and_save_rng_state", "graphsafe_run_with_rng_state"):
        own = {key: value for key, value in kwargs.items() if key != "rng_state"}
        return RandomCall(args[0], args[1:], own, saves="save" in name)
    return None


def same_layout(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def result_on_gpu(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """On a fake GPU: an op's results as meta tensors, in the layouts that Inductor has planned for."""
    with FakeTensorMode():
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: same_layout(tensor, "cuda"), (args, kwargs))
        result = op(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda tensor: same_layout(tensor, "meta"), result)


def bases(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that these are views of."""
    return [tensor._base for tensor in tensors if tensor._base is not None]


def attention_priority() -> list[int]:
    """The numbers of the attention backends, in the order that torch tries them."""
    return list(torch._C._get_sdp_priority_order())


def replace_cuda_attention(attend: Callable[..., torch.Tensor], priority: list[int]) -> None:
    """`attend` takes over scaled_dot_product_attention on CUDA tensors. It cannot be undone."""
    op, composite = torch.ops.aten.scaled_dot_product_attention.default, torch._C.DispatchKey.CompositeImplicitAutograd
    torch._C._set_sdp_priority_order(priority)
    op.py_kernels.pop(composite, None)
    global _attend
    _attend = attend

    @op.py_impl(composite)
    def by_device(query: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if query.device.type == "cuda":
            return attend(query, *args, **kwargs)
        return op._op_dk(composite, query, *args, **kwargs)


def replace_host_attention() -> None:
    """Eager code, whose tensors are on the host, gets the attention of CUDA tensors too. It cannot be undone."""
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for key in ("AutogradCPU", "AutogradMeta"):  # under inference_mode, torch's own kernel stays
        library.impl("scaled_dot_product_attention", _attend, key)
