"""Which buffer of a wrapper holds which graph node's value, and a probe between the wrapper's launches to read it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx
from torch._inductor import graph, ir, scheduler
from torch._inductor.codegen import triton, wrapper
from torch._inductor.virtualized import V

from toolkit._seam.inductor.watching.origins import _CONTROL_FLOW, call_name, is_call
from toolkit.patching import Patches

# The wrapper calls `PROBE(number of steps done, locals())`, which must be among its globals before it runs.
PROBE = "toolkit_probe"


@dataclass(frozen=True, eq=False)
class StoredValue:
    """A node's value as a strided view of the wrapper's variable `buffer`. A later kernel may compute it anew."""

    node: fx.Node
    buffer: str
    layout: tuple[Any, ...]
    may_be_inlined: bool

    def read(self, variables: Mapping[str, Any]) -> torch.Tensor | None:
        """None if the buffer was fused away, or has been freed because nothing reads it."""
        if not isinstance(tensor := variables.get(self.buffer), torch.Tensor):
            return None
        try:
            offset, *numbers = (_number(expression, variables) for expression in self.layout)
        except (KeyError, TypeError):  # a size that the wrapper keeps under another name
            return None
        rank = len(numbers) // 2
        return tensor.detach().as_strided(numbers[:rank], numbers[rank:], tensor.storage_offset() + offset)


def _number(expression: Any, variables: Mapping[str, Any]) -> int:
    symbols = getattr(expression, "free_symbols", ())
    return int(expression.subs({symbol: variables[symbol.name] for symbol in symbols}) if symbols else expression)


@dataclass
class WrapperStep:
    """A node of the schedule. `kernels` or `call` is what it launches, if anything. `stored` is whole after it."""

    nodes: list[fx.Node]
    reads: set[str]
    writes: set[str]
    call: str = ""
    kernels: list[str] = field(default_factory=list)
    draws_four_at_once: bool = False
    stored: list[StoredValue] = field(default_factory=list)


@dataclass
class _Lowered:
    """A node's IR as it was when `operations` of them existed. Inductor changes its boxes in place later."""

    node: fx.Node
    data: Any
    size: list[Any]
    reindexers: list[Any]
    operations: int


class BufferWatcher:
    """Fills in the steps of the graph that `follow` was last given."""

    def __init__(self, patches: Patches) -> None:
        self._graph: fx.Graph | None = None
        patches.around(graph.GraphLowering, "run_node")(self._lower)
        patches.around(scheduler.Scheduler, "enter_context")(self._begin_step)
        patches.around(scheduler.Scheduler, "_codegen")(self._generate)

        @patches.around(ir.ExternKernel, "copy_input")
        def copy(original: Any, source: Any) -> Any:
            result = original(source)
            if self._is_followed() and not source.get_read_names() & V.graph.mutated_buffers:
                data = _unboxed(source)  # it may have been loops when its node was lowered
                if known := self._nodes.get(id(data)) or self._nodes.get(id(_loops(data))):
                    self._note(known[0], result)
            return result

        @patches.around(scheduler.Scheduler, "__init__")
        def schedule(original: Any, *args: Any) -> None:
            if self._is_followed():  # the scheduler may give a buffer other loops
                self._buffers = {id(b.data): b for b in V.graph.buffers if isinstance(b, ir.ComputedBuffer)}
            original(*args)

        @patches.around(wrapper.PythonWrapperCodegen, "generate_kernel_call")
        def launch(original: Any, codegen: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            if self._is_followed() and self._steps:
                self._steps[-1].kernels.append(name)
            return original(codegen, name, *args, **kwargs)

        @patches.around(triton.TritonScheduling, "define_kernel")
        def define(original: Any, scheduling: Any, source: str, *args: Any) -> str:
            if self._is_followed() and self._steps:
                self._steps[-1].draws_four_at_once |= "rand4x(" in source or "randn4x(" in source
            return original(scheduling, source, *args)

    def follow(self, lowered: fx.Graph, copies: dict[fx.Node, fx.Node]) -> list[WrapperStep]:
        """`copies` maps the graph's nodes to those of its last functional form. The steps name the latter."""
        self._graph, self._copies = lowered, copies
        for node in list(copies.values()):
            if node.target is torch.ops.aten.convolution.default and node.args[2] is not None:
                _split_off_bias(node)
        self._steps: list[WrapperStep] = []
        self._values: list[_Lowered] = []
        self._nodes: dict[int, tuple[fx.Node, Any]] = {}
        self._writers: dict[str, list[tuple[int, int, bool]]] = defaultdict(list)  # operation, step, defines it
        return self._steps

    def _is_followed(self) -> bool:
        return self._graph is not None and getattr(getattr(V.graph, "module", None), "graph", None) is self._graph

    def _lower(self, original: Any, lowering: Any, node: fx.Node) -> Any:
        if not self._is_followed() or (copy := self._copies.get(node)) is None:
            return original(lowering, node)
        # Where an op was made to work in place, its users now read the tensor that it changes.
        for now, before in zip(_inputs(node), _inputs(copy), strict=False):
            if self._copies.get(now) is not before and len(_inputs(node)) == len(_inputs(copy)):
                self._note(before, lowering.env.get(now))
        buffers = len(lowering.buffers)
        result = original(lowering, node)
        if node.op == "output":  # only now are all writes to the inputs there
            for write in copy.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
                if changed := lowering.graph_inputs_original.get(write.args[0].name):
                    self._note(write, ir.TensorBox.create(changed))
        self._nodes.setdefault(id(_unboxed(result)), (copy, _unboxed(result)))
        is_new = not getattr(node.target, "is_view", False) or len(lowering.buffers) > buffers
        if node.op == "call_function" and is_new:
            self._note(copy, result)
        if (unbiased := copy.meta.get("toolkit_unbiased")) and len(lowering.buffers) > buffers:
            read = (
                _loops(_unboxed(result)).get_read_names() if isinstance(_loops(_unboxed(result)), ir.Pointwise) else ()
            )
            for buffer in lowering.buffers[buffers:]:
                if buffer.get_name() in read and list(buffer.get_size()) == list(result.get_size()):
                    self._note(unbiased, ir.TensorBox.create(buffer))
        return result

    def _note(self, node: fx.Node, value: Any) -> None:
        expected = node.meta.get("val")
        if not (isinstance(value, ir.TensorBox) and isinstance(expected, torch.Tensor)):
            return
        data, reindexers = _unboxed(value), []
        while isinstance(data, ir.BaseView):
            if isinstance(data, ir.DtypeView):
                return
            reindexers.append(data.make_indexer() if isinstance(data, ir.ReinterpretView) else data.make_reindexer())
            data = _unboxed(data.data)
        if isinstance(data, (ir.Buffer, ir.Loops)) and data.get_dtype() == expected.dtype:
            self._values.append(_Lowered(node, data, list(value.get_size()), reindexers, len(V.graph.operations)))

    def _begin_step(self, original: Any, schedule: Any, node: Any) -> None:
        if self._is_followed():
            self._probe(schedule)
            parts = node.get_nodes()

            def real(name: str) -> str:
                return schedule.mutation_real_name.get(name, name)

            origins = sorted({origin for part in parts for origin in part.node.origins if origin in self._copies})
            step = WrapperStep(
                [self._copies[n] for n in origins], {real(d.name) for d in node.read_writes.reads}, set()
            )
            step.call = call_name(parts[0].node) if is_call(parts[0].node) or _has_subgraphs(parts[0].node) else ""
            for part in parts:
                number = int(part.node.get_operation_name().removeprefix("op"))
                for output in part.get_outputs():
                    for name in {real(output.get_name()), *map(real, output.get_mutations())}:
                        step.writes.add(name)
                        self._writers[name].append((number, len(self._steps), name == output.get_name()))
            self._steps.append(step)
        original(schedule, node)

    def _probe(self, schedule: Any) -> None:
        schedule.flush()  # C++ loops wait to share a kernel
        V.graph.wrapper_code.writeline(f"{PROBE}({len(self._steps)}, locals())")

    def _generate(self, original: Any, schedule: Any, nodes: Any) -> None:
        original(schedule, nodes)
        if self._is_followed() and self._steps:
            self._probe(schedule)
            for step in self._steps:
                step.stored.clear()
            for value in self._values:
                self._place(value, schedule)

    def _place(self, value: _Lowered, schedule: Any) -> None:
        """Add a value to the step that completes it, unless that step changes it again."""
        buffer = self._buffers.get(id(value.data), value.data)
        if not isinstance(buffer, ir.Buffer) or not isinstance(buffer.get_output_spec(), ir.Layout):
            return
        if buffer.get_name() in V.graph.removed_buffers or buffer.get_name() in V.graph.inplaced_to_remove:
            return  # the kernel does not store it after all, even where the wrapper gives it the memory of an input
        name = schedule.mutation_real_name.get(buffer.get_name(), buffer.get_name())
        own = int(buffer.get_operation_name().removeprefix("op")) if isinstance(buffer, ir.Operation) else -1
        writers = self._writers[name]
        earlier = [step for number, step, defines in writers if defines or number < value.operations or number == own]
        if not earlier or sum(step <= max(earlier) for _, step, _ in writers) > len(earlier):
            return
        if layout := _strided(value, buffer):
            inlined = isinstance(_loops(buffer), ir.Pointwise)
            stored = self._steps[max(earlier)].stored
            if all((each.node, each.buffer) != (value.node, name) for each in stored):
                stored.append(StoredValue(value.node, name, layout, inlined))


def _split_off_bias(node: Any) -> None:
    """On a GPU a later kernel adds a convolution's bias, so the library's result needs a node of its own."""
    graph, (x, weight, bias, *settings), aten = node.graph, node.args, torch.ops.aten
    with graph.inserting_before(node):
        unbiased = graph.call_function(node.target, (x, weight, None, *settings))
        spread = graph.call_function(aten.reshape.default, (bias, [-1, *[1] * (node.meta["val"].ndim - 2)]))
    unbiased.meta, spread.meta = ({**each.meta, "toolkit_original": None} for each in (node, bias))
    node.target, node.args, node.meta["toolkit_unbiased"] = aten.add.Tensor, (unbiased, spread), unbiased


def _strided(value: _Lowered, buffer: Any) -> tuple[Any, ...] | None:
    """The offset, sizes and strides of a chain of views, if it has any."""
    variables = [sympy.Symbol(f"i{n}", integer=True, nonnegative=True) for n in range(len(value.size))]
    index: Any = [sympy.S.Zero if size == 1 else v for v, size in zip(variables, value.size, strict=True)]
    for reindex in (*value.reindexers, buffer.get_layout().make_indexer()):
        if isinstance(index, (list, tuple)):  # a ReinterpretView has given the position already
            index = reindex(index)
    ranges = dict(zip(variables, value.size, strict=True))
    index = sympy.expand(V.graph.sizevars.simplify_with_ranges(sympy.sympify(index), ranges))
    strides = [index.coeff(variable) for variable in variables]
    offset = sympy.expand(index - sum(v * stride for v, stride in zip(variables, strides, strict=True)))
    if any(part.free_symbols & ranges.keys() or part.is_negative for part in (offset, *strides)):
        return None
    return offset, *value.size, *strides


def _unboxed(value: Any) -> Any:
    while isinstance(value, ir.MutableBox):
        value = value.data
    return value


def _loops(buffer: Any) -> Any:
    return buffer.data if isinstance(buffer, ir.ComputedBuffer) else buffer


def _inputs(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def _has_subgraphs(operation: Any) -> bool:
    return type(operation).__name__.startswith(_CONTROL_FLOW)
