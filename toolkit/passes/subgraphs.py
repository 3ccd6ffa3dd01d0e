"""What a pass replaced, as small functions: each place before and after the pass, with the same inputs and outputs."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from toolkit._seam.dynamo import fake_tensors
from toolkit._seam.dynamo.fake_tensors import hint
from toolkit._seam.inductor import graph_edits
from toolkit._seam.tensors import tensors_in
from toolkit.lowering import spellings
from toolkit.lowering.spellings import Spelling
from toolkit.passes.checking import constants_of
from toolkit.passes.reading import value

_WIDER = 4  # how many calls upstream `ReplacedSubgraph.wider` starts


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, fake: Tensor) -> "TensorSpec":
        shape, stride = (tuple(map(hint, sizes)) for sizes in (fake.shape, fake.stride()))
        return cls(shape, stride, fake.dtype, fake.device, fake.requires_grad)


class Modes(NamedTuple):
    """The arguments of each `torch.autocast` that is open, and the grad mode."""

    autocasts: tuple[tuple[Any, ...], ...] = ()
    has_grad: bool = False


@dataclass(frozen=True)
class CallList:
    """Calls of a graph, in order. `fixed` has the numbers and the attributes that they read."""

    inputs: tuple[Node, ...]
    calls: tuple[tuple[Node, Spelling, Modes], ...]
    outputs: tuple[Node, ...]
    fixed: Mapping[Node, Any]

    def __call__(self, *inputs: Tensor, autocast: bool = True) -> tuple[Tensor, ...]:
        values = {**self.fixed, **dict(zip(self.inputs, inputs, strict=True))}
        uses = Counter([*self.outputs, *(each for _, call, _ in self.calls for each in call.nodes)])
        for node, call, modes in self.calls:
            with torch.set_grad_enabled(modes.has_grad), contextlib.ExitStack() as stack:
                for arguments in modes.autocasts if autocast else ():
                    stack.enter_context(torch.autocast(*arguments))
                values[node] = call.run(values.__getitem__)
            for each in call.nodes:
                uses[each] -= 1
                if not uses[each]:
                    del values[each]
        return tuple(values[node] for node in self.outputs)

    @property
    def text(self) -> str:
        """Equal for programs that make the same calls."""
        names = {node: repr(fixed) for node, fixed in self.fixed.items() if isinstance(fixed, (int, float))}
        names |= {node: f"%{n}" for n, node in enumerate([*self.inputs, *(node for node, _, _ in self.calls)])}
        calls = [(getattr(call.target, "__name__", call.target), call[1:], modes) for _, call, modes in self.calls]
        return repr(map_arg((calls, self.outputs), names.get))


class InputSource(NamedTuple):
    """How a subgraph's inputs come about: `program` computes them from these tensors, which have a graph's names."""

    leaves: tuple[tuple[str, TensorSpec], ...]
    program: CallList


@dataclass
class ReplacedSubgraph:
    """One place that a pass changed. `count` places in the step are like it.

    `source` computes the masks and indices among its inputs as the graph does, and takes floats as they come. `wider`
    starts further upstream, for a pass that relies on what made those floats. `narrowest` is the least precise float
    type that the original has, and `size` the bytes of all its values.
    """

    before: CallList
    after: CallList
    inputs: tuple[TensorSpec, ...]
    source: InputSource
    wider: InputSource
    narrowest: torch.dtype
    size: int
    count: int = 1

    @property
    def writes(self) -> bool:
        """Whether either form may work in place."""
        nodes = [node for each in (self.before, self.after) for node, _, _ in each.calls]
        return any(spellings.is_in_place(node) or "triton_kernel" in str(node.target) for node in nodes)

    @property
    def key(self) -> tuple[object, ...]:
        return self.before.text, self.after.text, self.inputs


class GraphChange:
    """A graph, and a copy of it that a pass has changed. `copies` has the node that each one was copied to."""

    def __init__(self, graph: Graph, changed: Graph, copies: Mapping[Node, Node], is_aten: bool) -> None:
        alive = set(changed.nodes)
        self._copies = {old: new for old, new in copies.items() if new in alive}
        self._originals = {new: old for old, new in self._copies.items()}
        self._modes = {node: modes for each in (graph, changed) for node, modes in _modes(each, is_aten).items()}
        self._edited: set[Node] = set()
        self._replaced: dict[Node, Node] = {}
        for node in graph.nodes:
            if node in self._copies:
                self._compare(node, self._copies[node])
        # The nodes that no float input reaches: constants, and what is made of masks and indices.
        self._exact: set[Node] = set()
        for node in graph.nodes:
            is_float_leaf = not node.op.startswith("call_") and any(map(_is_float, tensors_in(value(node))))
            if not is_float_leaf and all(each in self._exact or _is_number(each) for each in node.all_input_nodes):
                self._exact.add(node)

    def _compare(self, old: Node, new: Node) -> None:
        before, after = Spelling.of(old), Spelling.of(new)
        is_edited = before.target != after.target or constants_of(before) != constants_of(after)
        for was, now in () if is_edited else zip(before.nodes, after.nodes, strict=True):
            is_dropped = was not in self._copies or old.op == "output"
            if self._copies.get(was) is not now and is_dropped and isinstance(value(was), Tensor):
                self._replaced[was] = now
            elif self._copies.get(was) is not now or (was in self._edited and was not in self._replaced):
                is_edited = True
        if is_edited and old.op != "output":
            self._edited.add(old)
            if isinstance(value(old), Tensor) and new.users:
                self._replaced[old] = new

    def subgraphs(self) -> list[ReplacedSubgraph]:
        """Results that share some of the new arithmetic, or one of the old calls, are one subgraph."""
        groups: list[tuple[list[Node], set[Node]]] = []
        for old in sorted(self._replaced):
            olds, shared = [old], {n for n in self._new_side([old])[0] if any(map(_is_float, tensors_in(value(n))))}
            shared |= {node for node in self._old_side([old])[0] if isinstance(value(node), (tuple, list))}
            for group in [group for group in groups if group[1] & shared]:
                groups.remove(group)
                olds, shared = group[0] + olds, group[1] | shared
            groups.append((olds, shared))
        return [self._subgraph(sorted(olds)) for olds, _ in groups]

    def _old_side(self, olds: Collection[Node]) -> tuple[set[Node], set[Node]]:
        def is_inside(node: Node) -> bool:
            is_gone = node in self._edited or (node not in self._copies and node not in self._exact)
            return node in olds or (is_gone and node not in self._replaced)

        return _upstream(olds, is_inside)

    def _new_side(self, olds: Collection[Node]) -> tuple[set[Node], set[Node]]:
        own = {self._replaced[old] for old in olds}
        others = set(self._replaced.values()) - own

        def is_inside(node: Node) -> bool:
            is_new = node not in self._originals or self._originals[node] in self._edited
            return is_new and node not in others

        return _upstream(own, is_inside)

    def _subgraph(self, olds: list[Node]) -> ReplacedSubgraph:
        (old_calls, old_inputs), (new_calls, new_inputs) = self._old_side(olds), self._new_side(olds)
        counterparts = {new: old for old, new in self._replaced.items()} | self._originals
        read = {counterparts[node]: node for node in new_inputs}
        inputs = sorted(old_inputs | read.keys())
        before = self._program(inputs, old_calls, olds)
        after = self._program([read.get(n, n) for n in inputs], new_calls, [self._replaced[old] for old in olds])
        values = tensors_in([value(node) for node in (*inputs, *old_calls)])
        floats = [tensor.dtype for tensor in values if _is_float(tensor)]
        return ReplacedSubgraph(
            before,
            after,
            tuple(TensorSpec.of(value(node)) for node in inputs),
            self._source(inputs, 0),
            self._source(inputs, _WIDER),
            max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32),
            sum(math.prod(map(hint, tensor.shape)) * tensor.itemsize for tensor in values),
        )

    def _source(self, inputs: list[Node], depth: int) -> InputSource:
        near, edge = set[Node](), set(inputs)
        for _ in range(depth):
            near |= edge
            edge = {each for node in edge for each in node.all_input_nodes}

        def is_inside(node: Node) -> bool:
            is_float = isinstance(value(node), Tensor) and _is_float(value(node))
            return node.op != "placeholder" and (node in near or node in self._exact or not is_float)

        ends, last = set(inputs), max(inputs, default=None)
        while True:  # an in-place call changes a value that it is no input of
            calls, leaves = _upstream(ends, is_inside)
            users = {user for node in calls for user in node.users if last is not None and user < last}
            if not (more := {user for user in users - calls - ends if spellings.is_in_place(user) and is_inside(user)}):
                break
            ends |= more
        specs = tuple((leaf.name, TensorSpec.of(value(leaf))) for leaf in sorted(leaves))
        return InputSource(specs, self._program(sorted(leaves), calls, inputs))

    def _program(self, inputs: Sequence[Node], nodes: Iterable[Node], outputs: Sequence[Node]) -> CallList:
        calls = tuple((node, Spelling.of(node), self._modes[node]) for node in sorted(nodes))
        read = {each for _, call, _ in calls for each in call.nodes}
        fixed = {node: _fixed_value(node) for node in read if _is_fixed(node)}
        return CallList(tuple(inputs), calls, tuple(outputs), fixed)


def _upstream(ends: Iterable[Node], is_inside: Callable[[Node], bool]) -> tuple[set[Node], set[Node]]:
    """The calls behind `ends` that are inside, and the tensors that those read from outside."""
    inside, inputs, waiting = set[Node](), set[Node](), list(ends)
    while waiting:
        if (node := waiting.pop()) in inside or _is_fixed(node):
            continue
        if node.op != "placeholder" and (is_inside(node) or not isinstance(value(node), Tensor)):
            inside.add(node)
            waiting += node.all_input_nodes
        else:
            inputs.add(node)
    return inside, inputs


def _modes(graph: Graph, is_aten: bool) -> dict[Node, Modes]:
    """A pre-grad graph is compiled under the modes that it is entered with."""
    if is_aten:
        return dict.fromkeys(graph.nodes, Modes())
    outer = [(kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    regions: tuple[Node, ...] = ()
    has_grad, found = torch.is_grad_enabled(), {}
    for node in graph.nodes:
        found[node] = Modes((*outer, *(region.args for region in regions)), has_grad)
        regions, has_grad = fake_tensors.autocasts_after(node, regions), graph_edits.grad_mode_after(node, has_grad)
    return found


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point()


def _is_number(node: Node) -> bool:
    return isinstance(hint(value(node)), (int, float))


def _is_fixed(node: Node) -> bool:
    return node.op == "get_attr" or _is_number(node)


def _fixed_value(node: Node) -> Any:
    if node.op != "get_attr":
        return hint(value(node))
    return reduce(getattr, str(node.target).split("."), node.graph.owning_module)
