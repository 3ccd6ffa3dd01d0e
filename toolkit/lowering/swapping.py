"""Swapping one match in a Dynamo graph for its replacement, or saying why it must be left as it is."""

import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from toolkit._seam.dynamo.fake_tensors import storage
from toolkit._seam.inductor.lowering import dispatch, schemas
from toolkit._seam.inductor.lowering.short_errors import CompileError
from toolkit._seam.tensors import tensors_in
from toolkit.lowering import spellings
from toolkit.lowering.effects import Effect, Effects, FakeCall, storages
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.layouts import copy_in_order, hints, memory_order, strides_of
from toolkit.lowering.matching import Match, OpPattern, SubgraphPattern
from toolkit.lowering.module_rules import ModuleRule
from toolkit.lowering.nodes import example
from toolkit.lowering.signature import REQUIRED
from toolkit.lowering.spellings import BoundCall, Spelling
from toolkit.lowering.values import as_tuple


def rule_for(key: Any, replacement: Any) -> "Rule | ModuleRule":
    """The rule for one entry of `tk.substitute`."""
    is_module = isinstance(key, type) and issubclass(key, torch.nn.Module)
    for each in (replacement,) if is_module else (key, replacement):
        if not callable(each) or isinstance(each, type):
            raise DefinitionError(
                f"tk.substitute maps an op, a function or a module class to a function, and got {each!r:.60}."
            )
    return ModuleRule(key, replacement, _label(replacement)) if is_module else Rule(key, replacement)


class Rule:
    """A pattern and its replacement."""

    def __init__(self, key: Any, replacement: Any) -> None:
        self.key, self.replacement = key, replacement
        self.name, self.replacement_name = _label(key), _label(replacement)
        named = spellings.name_of(key)
        self.pattern = OpPattern(named[0], key) if named else SubgraphPattern(self.name, key, self._arity())

    def _arity(self) -> int:
        """A pattern's parameters with defaults are constants, unless the replacement takes them too."""
        own = inspect.signature(getattr(self.key, "forward", self.key)).parameters.values()
        positional = [each for each in own if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        required = sum(each.default is each.empty for each in positional)
        for count in range(len(positional), required - 1, -1):
            if _accepts(Spelling(self.replacement, (None,) * count, {})):
                return count
        raise DefinitionError(
            f"The pattern {self.name} has {required} parameter(s), and {self.replacement_name} cannot take them. "
            "Give both the same parameters."
        )

    def apply(self, match: Match, effects: Effects) -> str | None:
        """Swap one place, or say why it is left as it is."""
        if not match.outputs:
            return self._apply(match, effects)
        last, inside = max(match.outputs), {*match.nodes, *match.repeats}
        if any(user < last for output in match.outputs for user in output.users if user not in inside):
            return "one of its results is used before the last is computed"
        if len(storages(match.outputs)) < len(match.outputs):
            return "its results share memory"
        # Several results become one tuple, which is swapped as that of any call is.
        graph = last.graph
        with graph.inserting_before(last.next):
            root = graph.call_function(_as_one, match.outputs)
            items = [graph.call_function(operator.getitem, (root, k)) for k in range(len(match.outputs))]
        root.meta.update(last.meta, example_value=tuple(map(example, match.outputs)))
        for output, item in zip(match.outputs, items, strict=True):
            item.meta.update(output.meta)
            output.replace_all_uses_with(item, lambda user: user is not root and user not in inside)
        for node in (root, *items):
            effects.add(node, Effect())
        if (reason := self._apply(match._replace(root=root, nodes=[*match.nodes, root]), effects)) is not None:
            for output, item in zip(match.outputs, items, strict=True):
                item.replace_all_uses_with(output)
                graph.erase_node(item)
            graph.erase_node(root)
        return reason

    def _apply(self, match: Match, effects: Effects) -> str | None:
        root, name = match.root, self.replacement_name
        if any(node.kwargs.get("out") is not None for node in match.nodes):
            return "the call writes to out="
        if not match.calls:
            return f"the call's arguments cannot be handed to {self.name} with the same meaning"
        options = (spelling for call in match.calls for spelling in _spellings(self.replacement, call))
        if (spelling := next(filter(_accepts, options), None)) is None:
            _, args, kwargs = match.calls[0].spell(match.calls[0].essential())
            extra = ", ".join([f"{len(args)} argument(s)", *(f"{key}={value!r}" for key, value in kwargs.items())])
            return f"the call has {extra}, which {name} does not take"
        operands = spelling.nodes
        if reason := _hazard(match, operands, effects):
            return reason
        if not all(a == b for a, b in match.guards):  # a symbolic number is guarded from here on
            return "a size differs"
        try:
            trial = effects.run(spelling, root, whole=False)
        except Exception as error:
            has_number = any(isinstance(example(arg), (int, float)) for arg in spelling.args)
            if has_number and isinstance(error, (TypeError, AttributeError)):  # it was written for tensors
                return f"an argument is a number, and {name} fails on it: {error!s:.100}"
            advice = " It must not hold tensors of its own." if "FakeTensor" in str(error) else ""
            raise CompileError(f"{name} cannot replace {self.name}: {error!s:.400}{advice}") from None
        olds, news = as_tuple(example(root)), as_tuple(trial.result)
        if len(olds) != len(news) or not all(map(_can_stand_for, news, olds)):
            problem = f"it gives {_described(news)}, where the model has {_described(olds)}"
            raise CompileError(f"{name} cannot replace {self.name}: {problem}.")
        if not _side_writes(match, effects) <= trial.written:
            return f"the call updates an argument, and {name} does not"
        if _loses_an_alias(match, operands, trial, effects):
            return f"the result shares memory that may be written later, and that of {name} does not"
        _swap(match, spelling, trial, effects)
        return None


def _as_one(*results: Any) -> tuple[Any, ...]:
    return results


def _label(function: Any) -> str:
    op = None if isinstance(function, dispatch.Handle) else schemas.op_name(function)
    return op or getattr(function, "__name__", type(function).__name__)


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:
        return None  # one of torch's builtins, which raises its own error on wrong arguments


def _accepts(spelling: Spelling) -> bool:
    try:
        if (signature := _signature(spelling.target)) is not None:
            signature.bind(*spelling.args, **spelling.kwargs)
    except TypeError:
        return False
    return True


def _spellings(replacement: Callable[..., Any], call: BoundCall) -> Iterator[Spelling]:
    """Ways to hand a call's arguments to the replacement: as written, without defaults, and with them all.

    Where the replacement names a parameter as the op does, its own default or position does not count.
    """
    signature, filled = _signature(replacement), call.filled()
    own = {spellings.shared_name(name): each for name, each in (signature.parameters if signature else {}).items()}
    slots = [key for key, each in own.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    moved = set()
    for position, (key, parameter) in enumerate(call.parameters.items()):
        there = slots[position] if position < len(slots) else None
        if there != key and (key in own or there in call.parameters) and parameter.default is not REQUIRED:
            moved.add(key)
    needed = {
        key: value for key, value in filled.items() if key in own and not spellings.is_same(value, own[key].default)
    }
    for values in (call.given, call.essential(), filled):
        yield call.spell(values | needed, frozenset(moved))._replace(target=replacement)


def _destination(match: Match) -> Node | None:
    """The tensor that the place overwrites with its result."""
    return match.root.all_input_nodes[0] if spellings.is_in_place(match.root) else None


def _side_writes(match: Match, effects: Effects) -> set[Node]:
    """What the place writes besides its result, such as the running statistics of `batch_norm`."""
    return {each for node in match.nodes for each in effects.of(node).written} - {_destination(match)}  # type: ignore[return-value]


def _is_kept(node: Node, match: Match, operands: list[Node]) -> bool:
    """Whether a node of the match is still needed after the swap."""
    if node is match.root:
        return False
    if node in operands or node is _destination(match):
        return True
    return any(user not in match.nodes or _is_kept(user, match, operands) for user in node.users)


def _hazard(match: Match, operands: list[Node], effects: Effects) -> str | None:
    """Why the replacement, which runs where the pattern's last op did, might not see or do what the model's ops do."""
    root, parts = match.root, {*match.nodes, *match.repeats}
    if not all(isinstance(each, torch.Tensor) for each in as_tuple(example(root))):
        return "the call gives more than tensors"
    if not all(effects.of(node).known for node in match.nodes):
        return "what the call reads and writes is not known"
    if effects.is_reshaped_in_place([*operands, *parts]):
        return "an in-place op changes the shape of one of its tensors, or how autograd sees it"
    others, node = [], min(parts)
    while node is not root:
        if spellings.is_in_place(node) or (node not in parts and effects.of(node).written):
            return "an in-place op runs between its parts"
        if not effects.of(node).known:
            return f"{_label(node.target) if callable(node.target) else node.target} runs between its parts"
        others += [node] * (node not in parts)
        node = node.next
    for node in match.nodes:
        effect = effects.of(node)
        if not effect.is_pure and (_is_kept(node, match, operands) or match.nodes.count(node) > 1):
            return "a part draws random numbers or writes, and its result is used again"
        if effect.is_random and any(effects.of(other).is_random for other in others):
            return "random numbers are drawn between its parts"
        if node is not root and not set(others).isdisjoint(effects.users(effect.written)):
            return "a part updates a tensor that is read between its parts"
        if node is not root and any(user.target in ("register_hook", "retain_grad") for user in node.users):
            return "the model asks for the gradient of one of its parts"
    return None


def _loses_an_alias(match: Match, operands: list[Node], trial: FakeCall, effects: Effects) -> bool:
    """Whether the model's result is a view that a write could go through, and the replacement's is another."""
    root = match.root
    kept = [node for node in match.nodes if _is_kept(node, match, operands)]
    bases = [node for node in (*operands, *match.repeats, *kept) if storages([node]) & storages([root])]
    if not bases or _destination(match) is not None:
        return False
    pairs = zip(as_tuple(trial.result), as_tuple(example(root)), strict=True)
    base = example(bases[0])
    if set(bases) <= trial.storages.keys() and all(
        storage(new) == trial.storages[bases[0]]
        and hints([new.storage_offset(), *new.stride()])
        == hints([old.storage_offset() - base.storage_offset(), *old.stride()])
        for new, old in pairs
    ):
        return False
    # Once two views of this memory are outside the graph, the caller or the next graph may write to one.
    outside = [
        node for node in root.graph.nodes if node.op == "placeholder" or any(u.op == "output" for u in node.users)
    ]
    views = [node for node in outside if storages([node]) & storages([root])]
    escapes = len(views) > 1 and any(node >= root and node.op != "placeholder" for node in views)
    return escapes or effects.is_written_after(root, root)


class _Conversion(NamedTuple):
    """How a result is converted to match the model's: its dtype, and for a copy the order of its axes in memory."""

    dtype: torch.dtype
    order: list[int] | None

    def __call__(self, result: torch.Tensor) -> torch.Tensor:
        result = result.to(self.dtype)  # under autocast the original may have given another float type
        return result if self.order is None else copy_in_order(result, self.order)


def _conversions(match: Match, operands: list[Node], trial: FakeCall, effects: Effects) -> list[_Conversion]:
    root, conversions = match.root, []
    taken = set(trial.storages.values())
    for new, old in zip(as_tuple(trial.result), as_tuple(example(root)), strict=True):
        is_new = storage(old) not in storages(operands)
        is_shared = storage(new) in taken
        taken.add(storage(new))
        # A later view may rely on the strides, and a later write must not reach what a backward has saved.
        differs = strides_of(new) != strides_of(old)
        copy = is_new and (is_shared or differs or (old.requires_grad and effects.is_written_after(root, root)))
        conversions.append(_Conversion(old.dtype, memory_order(old) if copy else None))
    return conversions


def _swap(match: Match, spelling: Spelling, trial: FakeCall, effects: Effects) -> None:
    root, replacement, operands = match.root, spelling.target, spelling.nodes
    destination, side_writes = _destination(match), _side_writes(match, effects)
    conversions = _conversions(match, operands, trial, effects)
    needs_gradient = any(tensor.requires_grad for tensor in tensors_in(example(root)))

    def needs_copy(node: Node) -> bool:
        """The replacement must not change the model's tensors, nor save for its backward one that will change."""
        if node in side_writes:
            return False
        if node in trial.written or storages([node]) & storages([destination]):
            return True
        is_viewed = storages([node]) & storages([root])
        return needs_gradient and not is_viewed and effects.is_written_after(node, root)

    copies = [needs_copy(node) for node in operands if isinstance(example(node), torch.Tensor)]

    def substituted(into: torch.Tensor | None, /, *args: Any, **kwargs: Any) -> Any:
        if any(copies):
            copy = iter(copies)
            args, kwargs = map_aggregate(
                (args, kwargs), lambda value: value.clone() if isinstance(value, torch.Tensor) and next(copy) else value
            )
        news = as_tuple(replacement(*args, **kwargs))
        results = tuple(convert(each) for convert, each in zip(conversions, news, strict=True))
        if into is not None:
            return into.copy_(results[0])
        return results if is_sequence else results[0]

    is_sequence = isinstance(example(root), (tuple, list))
    with root.graph.inserting_before(root):
        new = root.graph.call_function(substituted, (destination, *spelling.args), spelling.kwargs)
    new.meta.update(root.meta)
    written = frozenset(node for node in (destination, *side_writes) if node is not None)
    effects.add(new, Effect(True, written, trial.is_random))
    root.replace_all_uses_with(new)
    for node in sorted({*match.nodes, *match.repeats}, reverse=True):
        if not node.users:
            root.graph.erase_node(node)


def _can_stand_for(new: Any, old: torch.Tensor) -> bool:
    if not isinstance(new, torch.Tensor):
        return False
    same_kind = (new.is_floating_point(), new.is_complex()) == (old.is_floating_point(), old.is_complex())
    return same_kind and new.shape == old.shape


def _described(values: Any) -> str:
    return ", ".join(f"{v.dtype}{list(v.shape)}" if isinstance(v, torch.Tensor) else type(v).__name__ for v in values)
