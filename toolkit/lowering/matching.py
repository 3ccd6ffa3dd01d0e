"""Finding a pattern in one of Dynamo's graphs. Shapes play no part, so dynamic ones match as static ones do."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from toolkit._seam.dynamo.fake_tensors import hint
from toolkit._seam.inductor.lowering import schemas
from toolkit.lowering import spellings
from toolkit.lowering.effects import Effects
from toolkit.lowering.errors import DefinitionError, placed, raising_line
from toolkit.lowering.nodes import example
from toolkit.lowering.signature import REQUIRED
from toolkit.lowering.spellings import BoundCall, Spelling
from toolkit.lowering.values import as_tuple

_COMMUTATIVE = {"add", "mul", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor", "eq", "ne"}
_ABOUT_A_TENSOR = {"size", "dim", "numel"}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


class Match(NamedTuple):
    """One place. `calls` has its arguments as the pattern takes them, and is empty if they are not understood.

    `nodes` are the model's nodes that the pattern covers, `repeats` the pairs of equal calls that were taken for one
    value, and `guards` pairs of numbers that must stay equal. `outputs` has the results of a pattern with several.
    """

    root: Node
    calls: list[BoundCall]
    nodes: list[Node]
    repeats: tuple[Node, ...] = ()
    guards: tuple[tuple[Any, Any], ...] = ()
    outputs: tuple[Node, ...] = ()


class OpPattern:
    """Every call of one op, however it is spelled."""

    def __init__(self, name: str, op: Callable[..., Any]) -> None:
        self.name, self.op = name, op

    def match(self, node: Node, effects: Effects) -> Match | None:
        found = next(spellings.bindings(node, beside=self.name), None)
        if found is None or found.name != self.name or not _gives_tensors(node):
            return None
        calls: list[BoundCall] = []
        for call in self._candidates(found):
            is_new = all(_text(call.source) != _text(other.source) for other in calls)
            if is_new and _means_the_same(call, call.source, found, node, effects):
                calls.append(call)
        return Match(node, calls, [node])

    def _candidates(self, found: BoundCall) -> Iterator[BoundCall]:
        """The model's arguments in each of the op's signatures: by name, also with its defaults, and by position."""
        for parameters in map(spellings.operands, spellings.signatures(self.op)):
            required = {key for key, parameter in parameters.items() if parameter.default is REQUIRED}
            flag = dict.fromkeys(required & {"cudnn_enabled"}, torch.backends.cudnn.enabled)
            for values in (found.given, found.filled() | flag):
                given = {key: value for key, value in values.items() if key in parameters}
                if required <= given.keys() and found.essential().keys() <= given.keys():
                    call = BoundCall(self.name, Spelling(self.op, (), {}), parameters, given)
                    if spellings.fits(call):
                        yield call._replace(source=call.written())
        yield spellings.by_position(self.name, found.source._replace(target=self.op))


def _means_the_same(own: BoundCall, spelled: Spelling, found: BoundCall, node: Node, effects: Effects) -> bool:
    """Whether the pattern's spelling, with the model's arguments, is the call that the model makes."""
    if _text(spelled) == _text(found.source):
        return True
    if (own.is_operator or found.is_operator) and len(own.essential()) == len(found.essential()):
        return True  # `2 - x` reaches the dispatcher as another op than `torch.sub(2, x)`
    return effects.agree(spelled, found.source, node)


def _text(spelling: Spelling) -> tuple[Any, str]:
    """What is equal for identical calls. As text, 1 differs from 1.0 and from True."""
    return spelling.target, repr((list(spelling.args), sorted(spelling.kwargs.items())))


class _State(NamedTuple):
    bound: dict[Node, Any]  # the pattern's node -> what it stands for in the model
    later: tuple[tuple[Any, Any], ...] = ()  # sizes and numbers, compared once every tensor is bound
    pairs: tuple[tuple[BoundCall, BoundCall, Node], ...] = ()  # the pattern's call, the model's, and the model's node
    repeats: tuple[Node, ...] = ()


class _Tracer(GraphAppendingTracer):
    """A graph has no place for grad mode and autocast, so a pattern that changes them would match too much."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.modes = self._current_modes()

    @staticmethod
    def _current_modes() -> list[bool]:
        return [torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))]

    def create_node(self, *args: Any, **kwargs: Any) -> Node:
        if self._current_modes() != self.modes:
            raise ValueError("It changes grad mode or autocast")
        return super().create_node(*args, **kwargs)


class SubgraphPattern:
    """The calls that a function makes, in the same structure. Its parameters stand for any tensor or number."""

    def __init__(self, name: str, function: Callable[..., Any], arity: int) -> None:
        graph = Graph()
        self.inputs = [graph.placeholder(f"x{k}") for k in range(arity)]
        try:
            with torch.enable_grad():
                tracer = _Tracer(graph)
                result = function(*(Proxy(node, tracer) for node in self.inputs))
        except Exception as error:
            advice = "A pattern is straight-line torch code that does not branch on its inputs or hold tensors"
            message = placed(f"The pattern {name}", raising_line(error), f"{error!s:.200}. {advice}.")
            raise DefinitionError(message) from None
        self.outputs = [each.node for each in as_tuple(result) if isinstance(each, Proxy)]
        if not 0 < len(set(self.outputs) - set(self.inputs)) == len(as_tuple(result)):
            raise DefinitionError(f"The pattern {name} must compute tensors from its parameters, and return each once.")
        self.root = max(self.outputs)
        graph.output(self.outputs)
        if any(map(_has_visible_write, graph.nodes)):
            raise DefinitionError(f"The pattern {name} changes a tensor in place. Write it without in-place ops.")
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        self.metadata: set[Node] = set()  # nodes such as x.shape[-1], which a static graph has as plain numbers
        for node in graph.nodes:
            asks = node.target is getattr and node.args[1] in ("shape", "dtype", "ndim", "device")
            sources = node.all_input_nodes
            if asks or node.target in _ABOUT_A_TENSOR or (sources and self.metadata.issuperset(sources)):
                self.metadata.add(node)
        for position, node in enumerate(self.inputs):
            if self.metadata.issuperset(node.users):
                raise DefinitionError(f"The pattern {name} does not use its parameter {position + 1}. Remove it.")

    def match(self, node: Node, effects: Effects) -> Match | None:
        if not _gives_tensors(node):
            return None
        others = sorted(self.outputs, reverse=True)[1:]
        for state in self._seek(others, node.graph, self._unify(self.root, node, _State({}))):
            guards: list[tuple[Any, Any]] = []
            if not all(_agree(self._evaluate(a, state), map_arg(b, example), guards) for a, b in state.later):
                continue
            if not all(effects.of(repeat).is_pure for repeat in state.repeats):
                continue
            is_understood = all(
                _means_the_same(own, own.written(), found, at, effects) for own, found, at in state.pairs
            )
            call = spellings.by_position("", Spelling(None, tuple(state.bound[each] for each in self.inputs), {}))
            nodes, outputs = [at for *_, at in state.pairs], tuple(state.bound[each] for each in self.outputs)
            return Match(node, [call] * is_understood, nodes, state.repeats, tuple(guards), outputs if others else ())
        return None

    def _seek(self, outputs: list[Node], graph: Graph, states: Iterable[_State]) -> Iterator[_State]:
        """Find the pattern's other results. One that the last does not depend on may be anywhere in the graph."""
        for state in states:
            if (output := next((each for each in outputs if each not in state.bound), None)) is None:
                yield state
                continue
            taken = {at for *_, at in state.pairs}
            for node in [each for each in graph.nodes if each not in taken and _gives_tensors(each)]:
                yield from self._seek(outputs, graph, self._unify(output, node, state))

    def _evaluate(self, value: Any, state: _State) -> Any:
        def of(node: Node) -> Any:
            return map_arg(state.bound[node], example) if node in state.bound else Spelling.of(node).run(of)

        try:
            return map_arg(value, of)
        except (IndexError, AttributeError, TypeError):
            return inspect.Parameter.empty  # such as x.shape[3] of a matrix: equal to nothing

    def _unify(self, own: Any, found: Any, state: _State) -> Iterator[_State]:
        is_tensor = isinstance(example(found), torch.Tensor)
        if isinstance(own, (tuple, list)) and isinstance(found, (tuple, list)):
            if len(own) == len(found):
                yield from self._unify_all(list(zip(own, found, strict=True)), state)
        elif not isinstance(own, Node) or own in self.metadata or (own in state.bound and not is_tensor):
            if not is_tensor:
                yield state._replace(later=(*state.later, (own, found)))
        elif own in state.bound:
            if state.bound[own] is found:
                yield state
            elif _same_call(state.bound[own], found):
                yield state._replace(repeats=(*state.repeats, state.bound[own], found))
        elif own in self.inputs:
            yield state._replace(bound={**state.bound, own: found})
        elif isinstance(found, Node):
            yield from self._unify_calls(own, found, state)

    def _unify_calls(self, own: Node, found: Node, state: _State) -> Iterator[_State]:
        mine = list(spellings.bindings(own, beside=spellings.op_of(found)))
        theirs = list(spellings.bindings(found, beside=spellings.op_of(own)))
        if not mine or not theirs or mine[0].name != theirs[0].name:
            return
        # The model's arguments have types, so its first binding is the right one. The last ones go by position.
        for a, b in [*((each, theirs[0]) for each in mine), (mine[-1], theirs[-1])]:
            keys, ours, others = list(a.essential() | b.essential()), a.filled(), b.filled()
            if all(key in ours and key in others for key in keys):
                break
        else:
            return
        pairs = [(ours[key], others[key]) for key in keys if key != "dim" or not _same_dims(ours[key], b)]
        if _promotes_otherwise(pairs, found):
            return
        respelled = a._replace(given=a.given | {key: others[key] for key in keys})
        state = state._replace(bound={**state.bound, own: found}, pairs=(*state.pairs, (respelled, b, found)))
        yield from self._unify_all(pairs, state)
        if a.name in _COMMUTATIVE and len(pairs) == len(keys) == 2:
            swapped = [(pairs[0][0], pairs[1][1]), (pairs[1][0], pairs[0][1])]
            if not _promotes_otherwise(swapped, found):
                yield from self._unify_all(swapped, state)

    def _unify_all(self, pairs: list[tuple[Any, Any]], state: _State) -> Iterator[_State]:
        if not pairs:
            yield state
            return
        for partial in self._unify(*pairs[0], state):
            yield from self._unify_all(pairs[1:], partial)


def _gives_tensors(node: Node) -> bool:
    value = example(node)
    return isinstance(value[0] if isinstance(value, (tuple, list)) and value else value, torch.Tensor)


def _has_visible_write(node: Node) -> bool:
    """Whether a pattern's node writes where its other nodes could see it. `x.exp().mul_(2)` does not."""
    if "out" in node.kwargs:
        return True
    if not spellings.is_in_place(node):
        return False
    written = node.all_input_nodes[0]
    is_own = written.op == "placeholder" or schemas.gives_new_tensor(spellings.op_of(written) or "")
    return not (is_own and node.users and len(written.users) == 1)


def _same_dims(dims: Any, found: BoundCall) -> bool:
    """Whether a pattern's constant `dim` is the model's, where one may count from the back."""
    rank = getattr(example(found.given.get("self")), "ndim", 0)
    if not rank or any(getattr(example(value), "ndim", 0) > rank for value in found.given.values()):
        return False
    rank += found.name == "unsqueeze"
    ours, theirs = as_tuple(dims), as_tuple(found.filled()["dim"])
    if not all(type(dim) is int for dim in ours + theirs):
        return False
    return [dim + rank * (dim < 0) for dim in ours] == [dim + rank * (dim < 0) for dim in theirs]


def _promotes_otherwise(pairs: list[tuple[Any, Any]], found: Node) -> bool:
    """Beside a tensor of floats 2 and 2.0 are one constant, but beside integers they are two."""
    operands = [value for value in map(example, found.all_input_nodes) if isinstance(value, torch.Tensor)]
    if operands and operands[0].is_floating_point():
        return False
    return any({type(a), type(b)} == {int, float} for a, b in pairs)


def _same_call(a: Any, b: Any) -> bool:
    """Whether the model makes one call twice, as in `torch.sin(x) * torch.sin(x)`."""
    if not (isinstance(a, Node) and isinstance(b, Node)) or spellings.op_of(a) is None:
        return False
    return _text(Spelling.of(a)) == _text(Spelling.of(b))


def _agree(a: Any, b: Any, guards: list[tuple[Any, Any]]) -> bool:
    if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
        return len(a) == len(b) and all(_agree(x, y, guards) for x, y in zip(a, b, strict=True))
    if not (isinstance(a, _NUMBERS) and isinstance(b, _NUMBERS)):
        return type(a) is type(b) and not isinstance(a, torch.Tensor) and a == b
    if isinstance(a, bool) != isinstance(b, bool):
        return False  # x[True] is not x[1]
    x, y = hint(a), hint(b)
    # Constants that float32 cannot tell apart are the same constant: 0.7978845608 is sqrt(2 / pi).
    if x is None or y is None or not (x == y or (isinstance(x, float) and math.isclose(x, y, rel_tol=6e-8))):
        return False
    guards += [(a, b)] if x == y else [(a, x), (b, y)]
    return True
