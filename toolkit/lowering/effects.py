"""What the nodes of a Dynamo graph do besides giving a value: writes, aliases, random numbers and changes of mode."""

import contextlib
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from toolkit._seam.dynamo import fake_tensors
from toolkit._seam.dynamo.fake_tensors import storage
from toolkit._seam.inductor.lowering import schemas
from toolkit._seam.tensors import map_tensors, tensors_in
from toolkit.lowering import spellings
from toolkit.lowering.nodes import example
from toolkit.lowering.spellings import Spelling

# Functions from these modules touch nothing but their arguments, though they may have no schema.
_PLAIN_MODULES = ("torch.nn.functional", "torch.functional", "_operator", "builtins", "math")
# A key of a node's `meta`. It holds the node's function, if that is known to write to none of its arguments.
READS_ONLY = "toolkit_reads_only"
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


class Effect(NamedTuple):
    """A node that is not `known`, such as a change of grad mode or a higher-order op, may do anything."""

    known: bool = True
    written: frozenset[Node] = frozenset()
    is_random: bool = False
    changes_metadata: bool = False

    @property
    def is_pure(self) -> bool:
        return self.known and not self.written and not self.is_random


def storages(nodes: Iterable[Any]) -> set[Hashable]:
    """The memory that the values of these nodes lie in."""
    return {storage(tensor) for node in nodes for tensor in tensors_in(example(node))}


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    if hasattr(tensor, "__tensor_flatten__") or tensor.layout != torch.strided:
        return tensor.detach().clone()
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


class FakeCall:
    """A call, made on copies of the fake values of the nodes among its arguments, and the ops that it dispatched.

    With `whole`, composite ops such as `aten.softmax` are recorded as they are, and not as their parts.
    """

    def __init__(self, spelling: Spelling, autocasts: Iterable[Node], whole: bool) -> None:
        self.ops: list[str] = []
        self.written: set[Node] = set()
        self.is_random = self.changes_metadata = False
        self._results: list[Any] = []  # kept alive, so that no id or storage is used twice
        examples = {node: example(node) for node in spelling.nodes}
        with fake_tensors.mode_of(tensors_in(list(examples.values()))), contextlib.ExitStack() as stack:
            for region in autocasts:
                stack.enter_context(torch.autocast(*region.args))  # type: ignore[arg-type]
            copies = {node: map_tensors(_empty_like, value) for node, value in examples.items()}
            self.storages = {node: storage(value) for node, value in copies.items() if isinstance(value, torch.Tensor)}
            self._labels = {id(t): f"{node}.{k}" for node in copies for k, t in enumerate(tensors_in(copies[node]))}
            if whole:
                stack.enter_context(torch.inference_mode())
            with fake_tensors.OpWatcher(self._record):
                self.result = spelling.run(copies.__getitem__)

    def _record(self, op: Any, arguments: dict[str, Any], written: list[Any], result: Any) -> None:
        name = schemas.op_name(op) or str(op)
        labelled = map_tensors(lambda tensor: self._labels.get(id(tensor), "constant"), arguments)
        self.ops.append(spellings.dispatched(name, labelled))
        self.written |= {node for node, memory in self.storages.items() if memory in map(storage, tensors_in(written))}
        is_off = arguments.get("train") is False or arguments.get("dropout_p") == 0
        self.is_random |= (torch.Tag.nondeterministic_seeded in op.tags and not is_off) or "empty" in name
        self.changes_metadata |= torch.Tag.inplace_view in op.tags
        self._results.append(result)
        self._labels |= {id(tensor): f"result {len(self.ops)}.{k}" for k, tensor in enumerate(tensors_in(result))}


class Effects:
    """The effects of one graph's nodes. Each is found when it is first asked for, by running the node on fakes."""

    def __init__(self, graph: Graph) -> None:
        self._found: dict[Node, Effect] = {}
        self._autocasts: dict[Node, tuple[Node, ...]] = {}
        self._users: dict[Hashable, list[Node]] = {}
        regions: tuple[Node, ...] = ()
        for node in graph.nodes:
            self._autocasts[node] = regions = fake_tensors.autocasts_after(node, regions)
            self._restore_example(node)
            self.note_uses(node)

    def _restore_example(self, node: Node) -> None:
        """Inductor's own passes insert nodes with no fake value, as when they move a `tanh` before a `cat`."""
        if example(node) is node and node.users and schemas.gives_new_tensor(spellings.op_of(node) or ""):
            with contextlib.suppress(Exception):  # the node then stays one whose effect is not known
                node.meta["example_value"] = self.run(Spelling.of(node), node, whole=False).result

    def note_uses(self, node: Node) -> None:
        """Take note of the memory that a node's inputs lie in now."""
        for memory in storages(node.all_input_nodes):
            self._users.setdefault(memory, []).append(node)

    def add(self, node: Node, effect: Effect) -> None:
        """Take note of a node that was inserted."""
        self._found[node], self._autocasts[node] = effect, self._autocasts.get(node.prev, ())
        self.note_uses(node)

    def run(self, spelling: Spelling, at: Node, whole: bool = True) -> FakeCall:
        """Make a call on fake tensors, under the autocast that holds at a node."""
        return FakeCall(spelling, self._autocasts[at], whole)

    def agree(self, a: Spelling, b: Spelling, at: Node) -> bool:
        """Whether two spellings reach the dispatcher as the same ops with the same arguments."""
        try:
            return self.run(a, at).ops == self.run(b, at).ops
        except Exception:
            return False  # one of them does not take these arguments

    def of(self, node: Node) -> Effect:
        if node not in self._found:
            self._found[node] = self._find(node)
        return self._found[node]

    def _find(self, node: Node) -> Effect:
        if node.op in ("placeholder", "get_attr", "output") or fake_tensors.only_logs(node):
            return Effect()
        if node.meta.get(READS_ONLY) is node.target:
            return Effect(is_random=True)
        if (name := spellings.op_of(node)) is None:
            return Effect(known=False)
        if isinstance(example(node), _NUMBERS) and "." not in name:
            return Effect()
        is_plain = getattr(node.target, "__module__", None) in _PLAIN_MODULES
        is_op = tensors_in(example(node)) and (node.op == "call_method" or spellings.overloads_of(name))
        if not (is_plain or is_op or name in ("size", "stride")):
            return Effect(known=False)
        try:
            call = self.run(Spelling.of(node), node)
        except Exception:
            return Effect(known=False)
        written = call.written | set(node.all_input_nodes[:1] if spellings.is_in_place(node) else ())
        # These two change how autograd sees a tensor.
        changes_metadata = node.target in ("requires_grad_", "detach_") or call.changes_metadata
        return Effect(True, frozenset(written), call.is_random, changes_metadata)

    def users(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes that take any of these values, or a view of one."""
        found = (user for memory in storages(nodes) for user in self._users.get(memory, ()))
        return [user for user in found if user.all_input_nodes]  # an erased node has no inputs

    def is_written_after(self, node: Node, place: Node) -> bool:
        """Whether anything later than `place` may write to the memory of `node`."""
        effects = (self.of(user) for user in self.users([node]) if user > place)
        return any(not effect.known or storages(effect.written) & storages([node]) for effect in effects)

    def is_reshaped_in_place(self, nodes: Iterable[Node]) -> bool:
        """After a call such as `x.t_()`, Dynamo's fake value no longer says what `x` was before."""
        return any(spellings.is_in_place(user) and self.of(user).changes_metadata for user in self.users(nodes))
