"""Running nodes of an ATen graph one by one: as eager does, in float64, or in float64 with random rounding."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from toolkit._seam.dynamo.fake_tensors import hint
from toolkit._seam.fake_gpu.dispatch import named_arguments
from toolkit._seam.inductor.watching.stages import schema_of
from toolkit._seam.tensors import map_tensors
from toolkit.compiler.fake_gpu import fused_attention
from toolkit.diagnosis import nodes, philox
from toolkit.diagnosis.parking import fetch, park, span
from toolkit.numerics import rounding

aten = torch.ops.aten
# Their result depends on the width of their arguments, or they run code that was written for one.
_BOUND_TO_WIDTH = re.compile(
    r"view\.dtype|nextafter|_scaled_mm|triton_kernel|auto_functionalized|inline_asm|nan_to_num"
)
# To run these again would talk to other ranks, or move a generator that the step needs.
_NOT_REPEATABLE = re.compile(r"c10d|rng_state|rand_eager|with_effects")
_SUMS_IN_OWN_DTYPE = re.compile(r"attention|index_put|index_add|scatter_(add|reduce)")
_DRAWS = {"rand", "randn", "randint", "inductor_random", "inductor_randint"}
_UNSET = {"empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided"}
# On a GPU, a value that is not needed for this many nodes waits on the host.
_LONG_WAIT = 150
MOST_IN_FLOAT64 = 1 << 27


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator


def is_unset(node: fx.Node) -> bool:
    return nodes.name_of(node) in _UNSET


@dataclass(frozen=True)
class Evaluator:
    """With `wide`, floats are float64, and only casts that round on purpose do so, given the `working` dtype.

    `sample` numbers a run with random rounding. `states` has the generator's state before each random op of the step.
    Without it, the evaluator compares graphs: every random op draws from one seed, and rounds as float32 at most.
    `narrower` gains the nodes that were not run in float64, each with a sentence that says why.
    """

    device: torch.device
    working: torch.dtype | None
    states: Mapping[fx.Node, Tensor] | None = None
    wide: bool = True
    sample: int = 0
    narrower: dict[fx.Node, str] = field(default_factory=dict)

    def values(self, order: Sequence[fx.Node], known: Mapping[fx.Node, Any], wanted: Any) -> dict[fx.Node, Any]:
        """Those of the `wanted` nodes."""
        found = {node: known[node] for node in wanted if node in known}
        return found | {node: value for node, value in self.run(order, known) if node in wanted}

    def run(self, order: Sequence[fx.Node], known: Mapping[fx.Node, Any]) -> Iterator[tuple[fx.Node, Any]]:
        """Each node with its value, from those of the leaves. A value is kept only until its last use."""
        uses: dict[fx.Node, list[int]] = defaultdict(list)
        for at, node in reversed(list(enumerate(order))):
            for source in node.all_input_nodes:
                uses[source].append(at)
        strided = {nodes.base_of(n.all_input_nodes[0]) for n in order if nodes.name_of(n).startswith("as_strided")}
        values = {node: _laid_out(value, node) if node in strided else value for node, value in known.items()}
        constants: set[fx.Node] = set()
        for at, node in enumerate(order):
            values |= {source: fetch(values[source]) for source in node.all_input_nodes}
            if self.states is None and constants.issuperset(node.all_input_nodes) and not nodes.is_random(node):
                constants.add(node)  # Inductor folds these in their own dtype
            value = self._compute(node, values, self.wide and node not in constants)
            values[node] = _laid_out(value, node) if node in strided else value
            yield node, values[node]
            for each in (*node.all_input_nodes, node):
                if each is not node:
                    uses[each].pop()
                if not uses[each]:
                    del values[each]
                elif uses[each][-1] > at + _LONG_WAIT and nodes.base_of(each) not in known:
                    values[each] = park(values[each])

    def _compute(self, node: fx.Node, values: Mapping[fx.Node, Any], wide: bool) -> Any:
        if node.op == "get_attr":
            return self._on_own_device(node.meta["toolkit_value"])
        label = str(node.target)
        if _NOT_REPEATABLE.search(f"{label} {nodes.name_of(node)}"):
            raise NotImplementedError(f"{nodes.users_op(node)} cannot be run a second time")
        if not wide:
            return self._call(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
        is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims", "toolkit", "higher_order")
        replays = self.states is not None and nodes.is_random(node) and "inductor_" not in label
        if not (is_foreign or replays or _BOUND_TO_WIDTH.search(label)):
            try:
                return self._in_float64(node, values)
            except torch.OutOfMemoryError:
                raise
            except Exception:
                pass  # the op has no float64 form; if it has another problem, it says so below
        self.narrower[node] = "The reference for {} is eager, since it has no float64 form."

        def narrowed(source: fx.Node) -> Any:
            if not nodes.is_float(source) or values[source].dtype == nodes.dtype_of(source):
                return values[source]
            return _laid_out(values[source].to(nodes.dtype_of(source)), source)

        result = self._call(node, *fx.node.map_arg((node.args, node.kwargs), narrowed))
        return map_tensors(lambda t: self._jittered(t, t.dtype), result) if self.sample else result

    def _on_own_device(self, value: Any) -> Any:
        """A subgraph runs out of the emulator's sight, so it must not name a GPU there."""
        if isinstance(value, fx.GraphModule) and self.device.type == "cpu":
            for node in value.graph.nodes:
                if "device" in node.kwargs:
                    node.update_kwarg("device", self.device)
            value.recompile()
        return value

    def _in_float64(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if nodes.is_cast(node):
            kept = node.meta["val"].itemsize == 1 or (self.working and nodes.rounds_on_purpose(node, self.working))
            if kept:
                return self._call(node, args, kwargs).float()
        if not nodes.only_moves(node):
            args, kwargs = fx.node.map_aggregate((args, kwargs), partial(_widened, self._wide_dtype(node)))
            if self.sample and _accumulates(node):
                dtype, numbers = self._summed_in(node), itertools.count(1)
                args, kwargs = map_tensors(lambda t: self._jittered(t, dtype, next(numbers)), (args, kwargs))
        result = self._call(node, args, kwargs, wide=True)
        if self.sample and nodes.is_float(node) and result is not None and not nodes.is_view(node):
            dtype = node.meta["val"].dtype
            dtype = torch.float32 if self.states is None and dtype.itemsize < 4 else dtype
            return rounding.jittered(result, dtype, self.sample, rounds=True)
        return result

    def _wide_dtype(self, node: fx.Node) -> torch.dtype:
        """For a 16-bit model's logits and embedding tables, float64 would take several times the step's memory."""
        if self.working is None or not any(map(is_large, (node, *node.all_input_nodes))):
            return torch.float64
        # After a graph break, the loss may be a graph of its own, which only takes its logits in 16 bits.
        given = node.graph.find_nodes(op="placeholder")
        if self.working.itemsize > 2 and not any(is_large(n) and n.meta["val"].itemsize == 2 for n in given):
            return torch.float64
        self.narrower[node] = "The reference for {} is float32, to save memory."
        return torch.float32

    def _jittered(self, value: Tensor, dtype: torch.dtype, argument: int = 0) -> Tensor:
        """Each argument moves in its own way, or the errors of two that are equal would cancel."""
        if not value.is_floating_point():
            return value
        return rounding.jittered(value if value.itemsize > 2 else value.float(), dtype, self.sample + 100 * argument)

    def _summed_in(self, node: fx.Node) -> torch.dtype:
        """What an op rounds its terms to."""
        name, dtype = nodes.name_of(node), next(filter(nodes.is_float, node.all_input_nodes)).meta["val"].dtype
        if self.states is not None and dtype == torch.float32:
            products = ("mm" in name or "attention" in name) and torch.backends.cuda.matmul.fp32_precision == "tf32"
            if products or ("conv" in name and self.device.type == "cuda" and torch.backends.cudnn.allow_tf32):
                return torch.bfloat16  # TF32 has two more bits, but is cut off rather than rounded
        return (
            dtype
            if dtype.itemsize > 2 or (self.states is not None and _SUMS_IN_OWN_DTYPE.search(name))
            else torch.float32
        )

    def _call(self, node: fx.Node, args: Any, kwargs: Any, wide: bool = False) -> Any:
        target: Any = node.target
        name = nodes.name_of(node)
        if function := node.meta.get("toolkit_function"):
            pairs = zip(flat((node.args, node.kwargs)), flat((args, kwargs)), strict=True)
            return function(*(value for source, value in pairs if isinstance(source, fx.Node)))
        if nodes.is_random(node) and name in _DRAWS:
            return self._draw(node, args, kwargs, wide)
        if target in (aten.view.default, aten._unsafe_view.default):  # strides here need not be those of the trace
            target = aten.reshape.default
        elif getattr(schema_of(target), "is_mutable", False):
            args = (map_tensors(Tensor.clone, args[0]), *args[1:])
        with self._generator_for(node):
            if wide and target in fused_attention.OPS:
                given = named_arguments(target, args, kwargs)
                results = fused_attention.compute(given, torch.float64, lambda n: torch.rand(n, device=self.device))
                return [*results[: None if "backward" in name else 1], *[None] * 8]
            result = target(*args, **kwargs)
        if is_unset(node):
            result.fill_(torch.nan if self.states is not None and result.is_floating_point() else 0)
        return result

    def _draw(self, node: fx.Node, args: Any, kwargs: Any, wide: bool) -> Tensor:
        name = nodes.name_of(node)
        if self.states is not None and "inductor" in name and node.meta["val"].device.type == "cpu":
            raise NotImplementedError("only the random numbers of Triton kernels can be drawn again")
        if self.states is not None and name == "inductor_random":
            return philox.floats(args[0], args[1], args[2], node.meta.get("toolkit_four_at_once", False))
        if self.states is not None and name == "inductor_randint":
            return philox.integers(*args)
        with self._generator_for(node):
            if self.states is not None:
                return node.target(*args, **kwargs)  # type: ignore[operator]
            if "randint" in name:  # from here on, alike before and after Inductor has put its own ops in
                return torch.randint(*args[:3], device=self.device).to(nodes.dtype_of(node))
            drawn = getattr(torch, args[2] if name == "inductor_random" else name)(args[0], device=self.device)
            return drawn if wide else drawn.to(nodes.dtype_of(node))

    @contextmanager
    def _generator_for(self, node: fx.Node) -> Iterator[None]:
        if not nodes.is_random(node):
            yield
            return
        generator = generator_of(self.device)
        before = generator.get_state()
        generator.manual_seed(0) if self.states is None else generator.set_state(self.states.get(node, before))
        try:
            yield
        finally:
            generator.set_state(before)


def flat(value: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return found


def is_large(node: fx.Node) -> bool:
    return nodes.is_float(node) and (hint(node.meta["val"].numel()) or 0) > MOST_IN_FLOAT64


def _widened(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.to(dtype)
    return dtype if isinstance(value, torch.dtype) and value.is_floating_point else value


def _accumulates(node: fx.Node) -> bool:
    """Whether an op may add up many floats, so that its error is that of its terms, however small the sum."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_exact = re.search(r"(?<!soft)max|min|sort|topk|^cat|copy|convert|pad|slice|select|flip", nodes.name_of(node))
    gives_integers = nodes.dtype_of(node) is not None and not nodes.is_float(node)
    return not (is_pointwise or is_exact or gives_integers) and any(map(nodes.is_float, node.all_input_nodes))


def _laid_out(value: Tensor, node: fx.Node) -> Tensor:
    """In the memory layout of the trace, which `as_strided` counts on."""
    (size, stride), offset = nodes.layout_of(node), hint(node.meta["val"].storage_offset())
    if (list(value.stride()), value.storage_offset()) == (stride, offset) or 0 in stride:
        return value
    return value.new_zeros(offset + span(size, stride)).as_strided(size, stride, offset).copy_(value)
