"""What the nodes of a Dynamo graph do besides giving a value: writes, aliases, random numbers and changes of mode."""

import contextlib
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from toolkit._seam.dynamo import fake_calls, graphs
from toolkit._seam.dynamo.graphs import example
from toolkit.lowering import spellings
from toolkit.lowering.spellings import Spelling

# Functions from these modules touch nothing but their arguments, though they may have no schema.
_PLAIN_MODULES = ("torch.nn.functional", "torch.functional", "_operator", "builtins", "math")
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
    return {fake_calls.storage(tensor) for node in nodes for tensor in fake_calls.tensors(example(node))}


def _spelling(node: Node) -> Spelling:
    return Spelling(node.target, node.args, dict(node.kwargs))


class Effects:
    """The effects of one graph's nodes. Each is found when it is first asked for, by running the node on fakes."""

    def __init__(self, graph: Graph) -> None:
        self._found: dict[Node, Effect] = {}
        self._autocasts: dict[Node, tuple[Node, ...]] = {}
        self._users: dict[Hashable, list[Node]] = {}
        regions: tuple[Node, ...] = ()
        for node in graph.nodes:
            self._autocasts[node] = regions = fake_calls.autocasts_after(node, regions)
            self._restore_example(node)
            self._note_uses(node)

    def _restore_example(self, node: Node) -> None:
        """Inductor's own passes insert nodes with no fake value, as when they move a `tanh` before a `cat`."""
        if example(node) is node and node.users and graphs.gives_new_tensor(spellings.op_of(node) or ""):
            with contextlib.suppress(Exception):  # the node then stays one whose effect is not known
                node.meta["example_value"] = self.run(_spelling(node), node, whole=False).result

    def _note_uses(self, node: Node) -> None:
        for storage in storages(node.all_input_nodes):
            self._users.setdefault(storage, []).append(node)

    def add(self, node: Node, effect: Effect) -> None:
        """Take note of a node that was inserted."""
        self._found[node] = effect
        self._note_uses(node)

    def run(self, spelling: Spelling, at: Node, whole: bool = True) -> fake_calls.FakeCall:
        """Make a call on fake tensors, under the autocast that holds at a node."""
        return fake_calls.run(*spelling, self._autocasts[at], whole)

    def agree(self, a: Spelling, b: Spelling, at: Node) -> bool:
        """Whether two spellings reach the dispatcher as the same ops with the same arguments."""
        try:
            first, second = ([spellings.dispatched(*op[:2]) for op in self.run(each, at).ops] for each in (a, b))
        except Exception:
            return False  # one of them does not take these arguments
        return first == second

    def of(self, node: Node) -> Effect:
        if node not in self._found:
            self._found[node] = self._find(node)
        return self._found[node]

    def _find(self, node: Node) -> Effect:
        if node.op in ("placeholder", "get_attr", "output"):
            return Effect()
        if (name := spellings.op_of(node)) is None:
            return Effect(known=False)
        if isinstance(example(node), _NUMBERS) and "." not in name:
            return Effect()
        is_plain = getattr(node.target, "__module__", None) in _PLAIN_MODULES
        is_op = fake_calls.tensors(example(node)) and (node.op == "call_method" or graphs.signatures(name))
        if not (is_plain or is_op or name in ("size", "stride")):
            return Effect(known=False)
        try:
            call = self.run(_spelling(node), node)
        except Exception:
            return Effect(known=False)
        written = call.written | set(node.all_input_nodes[:1] if spellings.is_in_place(node) else ())
        # These two change how autograd sees a tensor.
        changes_metadata = node.target in ("requires_grad_", "detach_") or any(op.changes_metadata for op in call.ops)
        return Effect(True, frozenset(written), any(op.is_random for op in call.ops), changes_metadata)

    def users(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes that take any of these values, or a view of one."""
        found = (user for storage in storages(nodes) for user in self._users.get(storage, ()))
        return [user for user in found if user.all_input_nodes]  # an erased node has no inputs

    def is_written_after(self, node: Node, place: Node) -> bool:
        """Whether anything later than `place` may write to the memory of `node`."""
        effects = (self.of(user) for user in self.users([node]) if user > place)
        return any(not effect.known or storages(effect.written) & storages([node]) for effect in effects)

    def is_reshaped_in_place(self, nodes: Iterable[Node]) -> bool:
        """After a call such as `x.t_()`, Dynamo's fake value no longer says what `x` was before."""
        return any(spellings.is_in_place(user) and self.of(user).changes_metadata for user in self.users(nodes))
