"""A step on a fake GPU: every wrapper runs, and allocates as it would, but large tensors are never computed.

Values matter only where Python reads one after a graph break. So with real tensors, masks, lengths and whatever else
is cheap are computed. Where a value that is read depends on more, it is made up, and that is announced as a guess.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from toolkit._seam import profiling
from toolkit._seam.fake_gpu import dispatch, launches
from toolkit._seam.inductor.watching.names import op_name
from toolkit._seam.tensors import dense_tensors, leaves, map_tensors
from toolkit.codegen.work import tensors_of, work_of
from toolkit.compiler.fake_gpu import guesses
from toolkit.compiler.fake_gpu.outputs import reserve_like
from toolkit.errors import ToolkitError
from toolkit.patching import Patches
from toolkit.profiler.tracing import Tracer
from toolkit.records.target import Target
from toolkit.user_code import running_line

_CHEAP_FLOPS, _CHEAP_BYTES = 10**9, 32 << 20  # each about 20 ms of one core
_LARGEST_MASK_BYTES = 1 << 30
_VIEWS_TOO = ("aten._unsafe_view", "aten.unsafe_", "inductor._reinterpret", "profiler.", "_c10d_functional.wait")


class DryTracer(Tracer):
    def __init__(self, fn: Any, target: Target) -> None:
        super().__init__(False, fn, target)
        self._unknown: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._in_wrapper = False

    def watch(self, patches: Patches) -> None:
        super().watch(patches)
        self._host = dispatch.host_device()
        dispatch.replace_host_attention()
        launches.allocate_with(patches, self._allocate)

    def _allocate(self, size: Any, stride: Any, dtype: torch.dtype) -> Tensor:
        with profiling.without_modes():
            return self._reserve(torch.empty_strided(size, stride, dtype=dtype, device="meta"))

    def _reserve(self, like: Tensor) -> Tensor:
        tensor = reserve_like(like, self._host)
        self._unknown.add(tensor.untyped_storage())
        return tensor

    def is_on_gpu(self, tensor: Tensor, inputs_are: bool = False) -> bool:
        """A lone number, such as an optimizer's count of steps, is on the host unless the GPU computed it."""
        return tensor.is_meta or tensor.ndim > 0 or tensor.requires_grad or inputs_are

    def _is_known(self, values: Any) -> bool:
        return not any(t.is_meta or t.untyped_storage() in self._unknown for t in dense_tensors(leaves(values)))

    def execute_graph(self, aten: Any, compiled: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        values = None
        if self.breaks and self._host.type != "meta":
            with self.unobserved(), torch.no_grad():
                values = [value if self._is_known(value) else None for value in aten(*inputs)]
        self._in_wrapper = True
        try:
            with self._direct.paused():
                outputs = super().execute_graph(aten, compiled, inputs)
        finally:
            self._in_wrapper = False
        with profiling.without_modes():
            for output, value in zip(outputs, values, strict=True) if values else ():
                if isinstance(output, Tensor) and value is not None and not self._is_known(output):
                    self._fill(output, value)
        return outputs

    def _on_launch(self, kernel: Any, arguments: dict[str, Any], mutated: set[str], launch: Callable[[], Any]) -> Any:
        if not self._in_wrapper:  # any of them may be an output
            self._unknown.update(tensor.untyped_storage() for tensor in dense_tensors(arguments.values()))
        return super()._on_launch(kernel, arguments, mutated, launch)

    def _fill(self, output: Tensor, value: Tensor) -> None:
        if output.shape == value.shape and output.nbytes == output.untyped_storage().nbytes():
            output.data.copy_(value)
            self._unknown.discard(output.untyped_storage())

    def execute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if call := dispatch.random_call_in(op, args, kwargs):
            result = self.execute(call.op, call.args, call.kwargs)
            return (torch.zeros(16, dtype=torch.uint8, device="cpu"), result) if call.saves else result
        known, tags = self._is_known((args, kwargs)), getattr(op, "tags", ())
        if getattr(op, "is_view", False) or torch.Tag.inplace_view in tags or op_name(op).startswith(_VIEWS_TOO):
            return op(*args, **kwargs)
        if torch.Tag.data_dependent_output in tags and not known:
            self._announce("a value")
            with profiling.without_modes():
                return op(*map_tensors(lambda t: torch.zeros(t.shape, dtype=t.dtype, device="cpu"), args), **kwargs)
        if (like := _on_meta(op, args, kwargs)) is None:
            result = self._without_meta_kernel(op, args, kwargs, known)
        else:
            if known and not self._in_wrapper and _is_cheap(op, *like):
                with suppress(NotImplementedError):  # only a GPU has this op
                    return op(*args, **kwargs)
            known, given = False, dict(zip(map(id, leaves(like[:2])), leaves((args, kwargs)), strict=True))
            with profiling.without_modes():
                result = map_tensors(lambda t: given[id(t)] if id(t) in given else self._reserve(t), like[2])
        written = [tensor for _, tensor, is_written in tensors_of(op, args, kwargs, result) if is_written]
        self._unknown.update(tensor.untyped_storage() for tensor in dense_tensors(written) if not known)
        return result

    def _without_meta_kernel(self, op: Any, args: Any, kwargs: dict[str, Any], known: bool) -> Any:
        """An op with wrong arguments comes here too, and raises its own error."""
        if not known and torch.Tag.dynamic_output_shape in getattr(op, "tags", ()):
            if self._host.type == "meta":
                raise ToolkitError(
                    f"The size of {op_name(op)} depends on values, and meta tensors have none. Pass CPU tensors."
                )
            self._announce(f"the input of {op_name(op)}")
        return op(*args, **kwargs)

    def _announce(self, what: str) -> None:
        place = "a branch or size inside a graph" if self._in_wrapper else running_line(Tracer.trace.__code__)
        guesses.announce(f"{what} that is read{f' at {place}' if place else ''} was not computed, and is taken to be 0")


def _on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any] | None:
    """The arguments and the result as meta tensors, unless the op cannot run on those."""
    with profiling.without_modes(), suppress(RuntimeError):
        args, kwargs = map_tensors(lambda tensor: dispatch.same_layout(tensor, "meta"), (args, kwargs))
        if op_name(op).startswith("aten.convolution"):  # the layout of its results depends on the device
            return args, kwargs, dispatch.result_on_gpu(op, args, kwargs)
        return args, kwargs, op(*args, **(kwargs | {"device": "meta"} if kwargs.get("device") else kwargs))
    return None


def _is_cheap(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    if op_name(op).startswith("higher_order."):  # it may hold a Triton kernel
        return False
    work = work_of(op, args, kwargs, result)
    is_float = any(tensor.is_floating_point() for tensor in dense_tensors(leaves(result)))
    return work.flops <= _CHEAP_FLOPS and work.bytes <= (_CHEAP_BYTES if is_float else _LARGEST_MASK_BYTES)
