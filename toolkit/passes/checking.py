"""Running a pass so that a faulty one does no harm: its change is checked, and undone if need be."""

import operator
import traceback
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from toolkit._seam.inductor import graph_edits
from toolkit.errors import ToolkitError
from toolkit.lowering.effects import READS_ONLY, storages
from toolkit.lowering.spellings import Spelling
from toolkit.passes.constants import forget_constants
from toolkit.passes.definition import Pass
from toolkit.passes.editing import described, evaluate, has_same_strides, inherit, is_alike
from toolkit.passes.reading import effects_of, value
from toolkit.records.passes import PassOutcome
from toolkit.user_code import frames_of, is_users, place_of


class _SavedNode(NamedTuple):
    op: str
    name: str
    call: Spelling
    meta: dict[str, Any]
    was_used: bool

    @property
    def value(self) -> Any:
        return self.meta.get("val", self.meta.get("example_value"))


def run_checked(each: Pass, graph: Graph) -> PassOutcome:
    """If the pass raises, or changes a shape or dtype, the graph stays as it was, and the outcome says why."""
    saved = {n: _SavedNode(n.op, n.name, Spelling.of(n), dict(n.meta), bool(n.users)) for n in graph.nodes}
    is_aten = each.stage != "pre_grad"
    effects_of.cache_clear()
    try:
        count = each(graph)
        if not isinstance(count, (int, type(None))) or (count or 0) < 0:
            raise ToolkitError(f"it returned a {type(count).__name__}, and must return the number of places it changed")
        changed = _checked_changes(graph, saved, is_aten)
        if changed and graph.owning_module is not None:
            graph.owning_module.recompile()
    except Exception as error:
        _restore(graph, saved)
        problem = f"The pass {each.name} is left out of a graph: {_reason(error)}."
        return PassOutcome(each.name, each.stage, problems=(problem,))
    finally:
        effects_of.cache_clear()
        forget_constants()
    places = dict.fromkeys(filter(None, (place_of(frames_of(node)) for node in changed)))
    return PassOutcome(each.name, each.stage, len(changed) if count is None else int(count), (*places,))


def _reason(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0][:300].rstrip(".")
    frames = [(f.filename, f.lineno, f.line) for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
    reason = text if isinstance(error, ToolkitError) else f"it raised {type(error).__name__}: {text}".rstrip(": ")
    return f"{reason} ({place_of(frames)})" if frames else reason


def constants_of(call: Spelling) -> str:
    """The arguments with each node blanked."""
    return repr(map_arg((call.args, call.kwargs), lambda _: "<node>"))


def _is_as_saved(node: Node, saved: dict[Node, _SavedNode]) -> bool:
    return node in saved and saved[node].call == Spelling.of(node) and value(node) is saved[node].value


def _checked_changes(graph: Graph, saved: dict[Node, _SavedNode], is_aten: bool) -> list[Node]:
    """Give new and edited nodes their fake values, and return the nodes whose lines have changed."""
    if len(graph.nodes) == len(saved) and all(_is_as_saved(node, saved) for node in graph.nodes):
        return []
    graph_edits.sort_nodes(graph)
    graph.lint()
    for op in ("placeholder", "output"):
        if [node for node in graph.nodes if node.op == op] != [node for node in saved if saved[node].op == op]:
            raise ToolkitError(f"it added or removed the graph's {op} node")
    changed: dict[Node, None] = {}
    for node in graph.nodes:
        now, before = Spelling.of(node), saved.get(node)
        if before and before.call.target == now.target and constants_of(before.call) == constants_of(now):
            is_stale = False
            for old, new in zip(before.call.nodes, now.nodes, strict=True):
                is_stale |= _check_input(node, old, new, saved) and not is_aten
                if new is not old:
                    is_dropped = old.op.startswith("call_") and not old.users
                    changed[new if new not in saved else old if is_dropped else node] = None
        elif node.op == "output":
            raise ToolkitError("it changed what the graph returns")
        else:
            is_stale = node.meta.get(READS_ONLY) is not node.target and not graph_edits.is_lowering(node)
            if before or node.meta.get("stack_trace"):
                changed[node] = None
        if is_stale and node.op != "output":
            node.meta["val" if is_aten else "example_value"] = _value_now(node)
    _erase_unused(graph, saved, is_aten)
    return list(changed) or sorted(saved.keys() - set(graph.nodes))


def _check_input(user: Node, old: Node, new: Node, saved: dict[Node, _SavedNode]) -> bool:
    """A node that the pass kept must get what it got before. Returns whether its own fake value is out of date."""
    was, now = saved[old].value, value(new)
    if new not in saved and not new.meta.get("stack_trace"):
        inherit(new, old)
    if was is None or now is was:
        return False
    if user.target is operator.getitem and isinstance(was, (tuple, list)):
        was, now = was[user.args[1]], now[user.args[1]]  # type: ignore[index]
    if not is_alike(now, was):
        place = place_of(frames_of(old))
        raise ToolkitError(f"it made {described(now)} of {described(was)}" + (f" ({place})" if place else ""))
    is_view = storages([saved[user].value]) & storages([was])
    return value(user) is saved[user].value and bool(is_view or not has_same_strides(now, was))


def _value_now(node: Node) -> Any:
    if node.op != "get_attr":
        return evaluate(Spelling.of(node), at=node)
    held: Any = node.graph.owning_module
    for name in str(node.target).split("."):
        held = getattr(held, name)
    return evaluate(Spelling(graph_edits.as_fake, (), {"held": held}), at=node)


def _erase_unused(graph: Graph, saved: dict[Node, _SavedNode], is_aten: bool) -> None:
    """What the pass left without users goes, unless it has an effect besides its value."""
    for node in reversed(graph.nodes):
        if node.users or not node.op.startswith("call_") or (node in saved and not saved[node].was_used):
            continue
        if is_aten:
            can_go = not node.is_impure()
        else:
            effect = effects_of(graph).of(node)
            can_go = effect.known and not effect.written and isinstance(value(node), (torch.Tensor, tuple))
        if can_go:
            graph.erase_node(node)


def _restore(graph: Graph, saved: dict[Node, _SavedNode]) -> None:
    alive = {node: node for node in graph.nodes}
    for node in alive:
        node.args, node.kwargs = (), {}
    for node in [node for node in alive if node not in saved]:
        graph.erase_node(node)
    last: Node | None = None
    for old, (op, name, call, meta, _) in saved.items():
        if old not in alive:
            alive[old] = graph.create_node(op, call.target, name=name, type_expr=old.type)
            graph_edits.copy_attributes(old, alive[old])
        node = alive[old]
        node.op, node.name, node.target, node.meta = op, name, call.target, meta
        node.args, node.kwargs = map_arg((call.args, call.kwargs), alive.__getitem__)
        if last is not None and last.next is not node:
            last.append(node)
        last = node
