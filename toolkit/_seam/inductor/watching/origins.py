"""Which line of Python is behind each graph node, whose lowering took it, and which node is behind each kernel line."""

import functools
import inspect
import operator
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import graph, ir, loop_body, lowering
from torch._inductor.codegen import common
from torch._inductor.virtualized import V

from toolkit._seam.inductor.watching.fx_text import op_name
from toolkit._seam.patching import Patches
from toolkit.records.kernel import Origin, Place

_TORCH, _TOOLKIT = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[3]}/"
_MACHINERY = (_TORCH, *(f"{_TOOLKIT}{part}/" for part in ("_seam", "codegen", "compiler", "lowering")), "<")
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n {3,}(.*))?')
_CONTAINERS = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")
# These are no calls: they unpack, check or steer, or they launch a kernel that is recorded as one.
_NO_CALLS = (
    "MultiOutput",
    "UserDefinedTritonKernel",
    "TMADescriptor",
    "AssertScalar",
    "Dynamic",
    "Conditional",
    "Switch",
    "WhileLoop",
    "InvokeSubgraph",
)


def place_of(frames: Iterable[tuple[str, Any, str | None]]) -> Place | None:
    """The innermost of (file, line, text), outermost first, that is not torch's own; else the innermost."""
    stack = list(frames)
    own = [frame for frame in stack if not frame[0].startswith(_MACHINERY) or frame[0].startswith("<ipython")]
    if not stack:
        return None
    file, line, text = (own or stack)[-1]
    return Place(file_label(file), int(line or 0), (text or "").strip())


def file_label(file: str) -> str:
    """'In[3]' for a notebook's cell, else the file's name with no folder."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    label = shell.compile.format_code_name(file) if shell else None
    return label[1] if label else Path(file).name


def users_name(source: str) -> str:
    """Dynamo's `L['self']._modules['fc']._parameters['weight']` as self.fc.weight."""
    return _CONTAINERS.sub(r".\1", re.sub(r"\b[LG]\['([^']*)'\]", r"\1", source))


def is_call(node: Any) -> bool:
    """Whether an IR node calls code that Inductor did not generate."""
    return isinstance(node, ir.ExternKernel) and not type(node).__name__.startswith(_NO_CALLS)


class Origins:
    """Follows each FX node from its lowering, through the loop bodies that inline it, to the variables of a kernel."""

    def __init__(self, patches: Patches) -> None:
        self.known: dict[fx.Node, Origin] = {}
        self.makers: dict[int, tuple[Any, fx.Node]] = {}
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

    def current(self) -> fx.Node | None:
        """The node whose code is being generated. A reduction or store belongs to the node that made the buffer."""
        buffer = getattr(getattr(V.kernel, "current_node", None), "node", None)
        return self._evaluating[-1] or getattr(getattr(getattr(buffer, "data", None), "inner_fn", None), "node", None)

    def being_lowered(self) -> fx.Node | None:
        return self._lowering[-1] if self._lowering else None

    def maker(self, operation: Any) -> Origin | None:
        """The origin of an extern call."""
        node: Any = self.makers.get(id(operation), (None, getattr(operation, "origin_node", None)))[1]
        return self.known.get(node) or next(iter(self.behind([operation])), None)

    def behind(self, operations: Iterable[Any], *more: fx.Node | None) -> list[Origin]:
        """The origins of IR operations, in the graph's order."""
        nodes = {node for operation in operations for node in getattr(operation, "origins", ())} | set(more)
        own = [node for node in nodes if node and node in self.known and node.graph is V.graph.module.graph]
        return [self.known[node] for node in sorted(own, key=lambda node: node._sort_key)]

    def _labelled(self, inner_fn: Any, node: fx.Node) -> Any:
        @functools.wraps(inner_fn)
        def labelled(*args: Any, **kwargs: Any) -> Any:
            self._evaluating.append(node)
            try:
                return inner_fn(*args, **kwargs)
            finally:
                self._evaluating.pop()

        labelled.node = node  # type: ignore[attr-defined]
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
        self.makers.update({id(call): (call, node) for call in calls})
        whole = node.meta.get("original_aten")
        same = whole is None or getattr(whole, "overloadpacket", whole) is getattr(target, "overloadpacket", target)
        prefix = f"{lowerer.name}." if isinstance(lowerer, graph.SubgraphLowering) else ""
        self.known[node] = Origin(
            prefix + node.name,
            op_name(target),
            None if same else op_name(whole),
            place_of(frames_of(node)),
            tuple(prefix + source.name for source in _producers(node)),
            "extern" if calls else "lowered",
            call_name(calls[-1]) if calls else _author(target),
        )
        return result


def frames_of(node: fx.Node) -> list[tuple[str, str, str]]:
    """The (file, line, text) of each call that led to a node, outermost first.

    A node that a pass made may have no trace. The nearest node that uses it is from the same line, as a rule.
    """
    level = [node]
    for _ in range(4):
        if trace := next((n.meta["stack_trace"] for n in level if n.meta.get("stack_trace")), None):
            return _FRAME.findall(trace)
        level = [user for n in level for user in n.users][:16]
    return []


def call_name(call: Any) -> str:
    """What the wrapper calls: 'extern_kernels.mm', 'torch.ops.aten.sort.stable'."""
    return call.python_kernel_name or (op_name(call.op_overload) if call.op_overload else type(call).__name__)


def _producers(node: fx.Node) -> list[fx.Node]:
    return [p for n in node.all_input_nodes for p in (_producers(n) if n.target is operator.getitem else [n])]


def _author(target: Any) -> str:
    """Whose lowering: Inductor's, the toolkit's, or the user's function, which Inductor's helpers may have wrapped."""
    registered = getattr(lowering, "user_lowerings", {}).get(target) or lowering.lowerings.get(target, target)
    level, author = [registered], "Inductor"
    for _ in range(5):
        functions = [f for f in level if inspect.isfunction(f)]
        for function in functions:
            file = function.__code__.co_filename
            if not file.startswith((_TORCH, _TOOLKIT)):
                return f"{function.__name__} ({file_label(file)}, line {function.__code__.co_firstlineno})"
            if file.startswith(_TOOLKIT):
                author = "toolkit"
        if any(type(value).__module__.startswith("toolkit.") for value in level):
            author = "toolkit"
        level = [value for function in functions for value in _held_by(function)]
    return author


def _held_by(function: Any) -> Iterable[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # a variable that was never assigned
            continue
