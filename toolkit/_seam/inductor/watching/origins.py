"""Which graph node is behind each operation of Inductor's IR, and behind each variable of a kernel."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch import fx
from torch._inductor import graph, ir, loop_body, lowering
from torch._inductor.codegen import common, triton
from torch._inductor.virtualized import V

from toolkit._seam.inductor.watching.names import op_name
from toolkit.patching import Patches
from toolkit.records.kernel import Origin

# Newer versions keep a second table of lowerings, which they look in first.
_OVERRIDES: dict[Any, Any] = vars(lowering).get("user_lowerings", {})
# These classes of extern kernel call nothing, or launch a kernel that has a record of its own.
_CONTROL_FLOW = ("Conditional", "Switch", "WhileLoop", "InvokeSubgraph")
_NO_CALLS = ("MultiOutput", "AssertScalar", "Dynamic", *_CONTROL_FLOW, "UserDefinedTritonKernel", "TMADescriptor")


def is_call(node: Any) -> bool:
    """Whether an IR node calls code that Inductor did not generate."""
    return isinstance(node, ir.ExternKernel) and not type(node).__name__.startswith(_NO_CALLS)


class Origins:
    """Follows each FX node from its lowering, through the loop bodies that inline it, to the variables of a kernel.

    `describe(node, op, prefix, extern_call, lowering)` makes the Origin of each node that has been lowered.
    """

    def __init__(self, patches: Patches, describe: Callable[[fx.Node, Any, str, str, Any], Origin]) -> None:
        self._describe = describe
        self.known: dict[fx.Node, Origin] = {}
        self._makers: dict[int, tuple[Any, fx.Node]] = {}
        self._lowering: list[fx.Node] = []
        self._evaluating: list[fx.Node | None] = [None]
        patches.around(graph.GraphLowering, "call_function")(self._lower)

        @patches.around(ir.IRNode, "__post_init__")
        def label_loops(original: Any, loops: Any) -> None:
            original(loops)
            if self._lowering and isinstance(loops, ir.Loops):
                object.__setattr__(loops, "inner_fn", self._labelled(loops.inner_fn, self._lowering[-1]))

        @patches.around(loop_body.LightTracer, "create_node")
        def label_step(original: Any, *args: Any, **kwargs: Any) -> Any:
            step = original(*args, **kwargs)
            step.meta["toolkit_origin"] = self._evaluating[-1]
            return step

        @patches.around(loop_body.InterpreterShim, "run_node")
        def replay_step(original: Any, interpreter: Any, step: fx.Node) -> Any:
            self._evaluating.append(step.meta.get("toolkit_origin") or self._evaluating[-1])
            try:
                return original(interpreter, step)
            finally:
                self._evaluating.pop()

        @patches.around(common.CSE, "newvar")
        def label_variable(original: Any, cse: Any, *args: Any, **kwargs: Any) -> Any:
            variable = original(cse, *args, **kwargs)
            vars(V.kernel).setdefault("toolkit_variables", {})[variable.name] = self.current()
            return variable

        @patches.around(triton.TritonKernel, "partial_accumulate")
        def label_accumulator(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> None:
            name = f"accum{len(kernel.saved_partial_accumulate)}"  # a mix-order reduction's sum over its rows
            vars(kernel).setdefault("toolkit_variables", {})[name] = self.current()
            original(kernel, *args, **kwargs)

    def current(self) -> fx.Node | None:
        """The node whose code is being generated. A reduction or store belongs to the node that made the buffer."""
        scheduled = V.kernel.current_node if isinstance(V.kernel, common.Kernel) else None
        if self._evaluating[-1] or not (scheduled and isinstance(scheduled.node, ir.ComputedBuffer)):
            return self._evaluating[-1]
        return getattr(scheduled.node.data.inner_fn, "toolkit_origin", None)

    def being_lowered(self) -> fx.Node | None:
        return self._lowering[-1] if self._lowering else None

    def maker(self, operation: Any) -> Origin | None:
        """The origin of an extern call."""
        node: Any = self._makers.get(id(operation), (None, operation.origin_node))[1]
        return self.known.get(node) or next(iter(self.behind([operation])), None)

    def behind(self, operations: Iterable[Any], *more: fx.Node | None) -> list[Origin]:
        """The origins of IR operations, in the graph's order."""
        nodes = {node for operation in operations for node in operation.origins} | set(more)
        own = [node for node in nodes if node and node in self.known and node.graph is V.graph.module.graph]
        return [self.known[node] for node in sorted(own)]

    def _labelled(self, inner_fn: Any, node: fx.Node) -> Any:
        @functools.wraps(inner_fn)
        def labelled(*args: Any, **kwargs: Any) -> Any:
            self._evaluating.append(node)
            try:
                return inner_fn(*args, **kwargs)
            finally:
                self._evaluating.pop()

        labelled.toolkit_origin = node  # type: ignore[attr-defined]
        return labelled

    def _lower(self, original: Any, lowerer: Any, target: Any, args: Any, kwargs: Any) -> Any:
        node, done = lowerer.current_node, len(lowerer.operations)
        if target is operator.getitem:
            return original(lowerer, target, args, kwargs)
        self._lowering.append(node)
        try:
            result = original(lowerer, target, args, kwargs)
        finally:
            self._lowering.pop()
        calls = [operation for operation in lowerer.operations[done:] if is_call(operation)]
        self._makers.update({id(call): (call, node) for call in calls})
        prefix = f"{lowerer.name}." if isinstance(lowerer, graph.SubgraphLowering) else ""
        registered = _OVERRIDES.get(target) or lowering.lowerings.get(target, target)
        self.known[node] = self._describe(node, target, prefix, call_name(calls[-1]) if calls else "", registered)
        return result


def call_name(call: Any) -> str:
    """What the wrapper calls: 'extern_kernels.mm', 'torch.ops.aten.sort.stable'."""
    return call.python_kernel_name or (op_name(call.op_overload) if call.op_overload else type(call).__name__)
