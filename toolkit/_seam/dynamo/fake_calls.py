"""Running a call of a Dynamo graph again on fake tensors, to see what reaches the dispatcher."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C import _functorch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Node, map_arg
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

from toolkit._seam.dynamo import graphs


class Dispatched(NamedTuple):
    """One op as the dispatcher got it. `arguments` has all that its schema names, with a label for each tensor."""

    name: str
    arguments: dict[str, Any]
    is_random: bool
    changes_metadata: bool


class FakeCall(NamedTuple):
    """What a call did. `written` and `storages` speak of the nodes among its arguments."""

    result: Any
    ops: list[Dispatched]
    written: set[Node]
    storages: dict[Node, Hashable]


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


def tensors(value: Any) -> list[torch.Tensor]:
    """The tensors in a nest of containers."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def autocasts_after(node: Node, before: tuple[Node, ...]) -> tuple[Node, ...]:
    """The autocast regions of the graph that are open after `node`, given those that were open before it."""
    if node.target is _enter_autocast:
        return (*before, node)
    return tuple(each for each in before if node.target is not _exit_autocast or each is not node.args[0])


class _Recorder(TorchDispatchMode):
    def __init__(self, labels: dict[int, str]) -> None:
        super().__init__()
        self.labels = labels
        self.ops: list[Dispatched] = []
        self.written: set[Hashable] = set()
        self.results: list[Any] = []  # kept alive, so that no id or storage is used twice

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.namespace == "prim":
            return result
        formals = func._schema.arguments
        values = {formal.name: formal.default_value for formal in formals}
        values |= dict(zip(values, args, strict=False)) | kwargs
        # SchemaInfo knows what schemas leave out, such as that batch_norm writes its statistics when it trains.
        info = torch._C._SchemaInfo(func._schema)
        info.add_argument_values({name: value for name, value in values.items() if isinstance(value, bool)})
        for name, value in values.items():
            if tensors(value) and info.is_mutable(name):
                self.written.update(map(storage, tensors(value)))
        labelled = tree_map_only(torch.Tensor, lambda tensor: self.labels.get(id(tensor), "constant"), values)
        name = graphs.op_name(func) or str(func)
        is_off = values.get("train") is False or values.get("dropout_p") == 0
        is_random = (torch.Tag.nondeterministic_seeded in func.tags and not is_off) or "empty" in name
        self.ops.append(Dispatched(name, labelled, is_random, torch.Tag.inplace_view in func.tags))
        self.results.append(result)
        self.labels |= {id(tensor): f"result {len(self.ops)}.{k}" for k, tensor in enumerate(tensors(result))}
        return result


def _like(tensor: torch.Tensor) -> torch.Tensor:
    if is_traceable_wrapper_subclass(tensor) or tensor.layout != torch.strided:
        return tensor.detach().clone()
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def run(function: Callable[..., Any] | str, args: Any, kwargs: Any, autocasts: Sequence[Node], whole: bool) -> FakeCall:
    """Call a function, or the method of that name, on copies of the fake values of the nodes among the arguments.

    With `whole`, composite ops such as `aten.softmax` are recorded as they are, and not as their parts.
    """
    examples: dict[Node, Any] = {}
    map_arg((args, kwargs), lambda node: examples.setdefault(node, graphs.example(node)))
    fakes = [leaf for leaf in map(_innermost, tensors(list(examples.values()))) if isinstance(leaf, FakeTensor)]
    mode = fakes[0].fake_mode if fakes else detect_fake_mode() or torch._subclasses.FakeTensorMode()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mode)
        stack.enter_context(enable_python_dispatcher())
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        for region in autocasts:
            stack.enter_context(torch.autocast(*region.args))  # type: ignore[arg-type]
        copies = {node: tree_map_only(torch.Tensor, _like, value) for node, value in examples.items()}
        args, kwargs = map_arg((args, kwargs), copies.__getitem__)
        labels = {id(t): f"{node}.{k}" for node, value in copies.items() for k, t in enumerate(tensors(value))}
        if isinstance(function, str):
            function, args = getattr(args[0], function), args[1:]
        with torch.inference_mode() if whole else contextlib.nullcontext(), _Recorder(labels) as recorder:
            result = function(*args, **kwargs)
    storages = {node: storage(value) for node, value in copies.items() if isinstance(value, torch.Tensor)}
    return FakeCall(result, recorder.ops, {node for node in storages if storages[node] in recorder.written}, storages)
