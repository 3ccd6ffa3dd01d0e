"""A graph's schedule: its loops as text, its steps, and the fusions that Inductor refused."""

from collections.abc import Iterator
from typing import Any

from torch import fx

from toolkit.records.compilation import Refusal, Step
from toolkit.records.drafts import FusionGroup, GraphDraft, IrOperation


def before_fusion(draft: GraphDraft, groups: list[list[IrOperation]]) -> None:
    draft.ir_before += map(_ir_text, groups)


def after_fusion(draft: GraphDraft, groups: list[FusionGroup], refused: list[tuple[str, str, str]]) -> None:
    draft.ir_after += (_ir_text(group.operations) for group in groups)
    draft.refusals += _still_apart(refused, groups, draft)
    numbered = list(enumerate(groups, len(draft.steps)))
    maker = {name: at for at, group in numbered for operation in group.operations for name in operation.writes}
    for at, group in numbered:
        after = {maker[name] for name in group.reads if name in maker} - {at}
        draft.steps.append(Step(group.names, group.nodes, group.call, tuple(sorted(after))))


def _still_apart(
    refused: list[tuple[str, str, str]], groups: list[FusionGroup], draft: GraphDraft
) -> Iterator[Refusal]:
    """One refusal for each pair of final groups. Those that a later round overcame are dropped."""
    home = {name: at for at, group in enumerate(groups) for name in group.names}
    last: dict[tuple[int, int], str] = {}
    for one, other, reason in refused:
        if one in home and other in home and home[one] != home[other]:
            last[min(home[one], home[other]), max(home[one], home[other])] = reason
    for (a, b), reason in sorted(last.items()):
        first, second = groups[a], groups[b]
        shared = {
            name: min(size, second.touched[name]) for name, size in first.touched.items() if name in second.touched
        }
        names = tuple(draft.tensor_name(name) for name in sorted(shared, key=lambda name: -shared[name]))
        between = (group for group in groups[a + 1 : b] if group.is_extern and group.names[0] in second.ancestors)
        blocked = any(group.ancestors.intersection(first.names) for group in between)
        yield Refusal(first.names, second.names, reason, sum(shared.values()), names, blocked)


def _ir_text(group: list[IrOperation]) -> str:
    """Inductor's own dump generates every kernel once more, and is ten times as long. This has the loops alone."""
    lines = [line for operation in group for line in _operation_lines(operation)]
    if len(group) > 1:
        lines = [f"with fused({', '.join(operation.name for operation in group)}):", *(f"    {s}" for s in lines)]
    return "\n".join(lines)


def _operation_lines(operation: IrOperation) -> Iterator[str]:
    ops = ", ".join(dict.fromkeys(origin.decomposed_from or origin.op for origin in operation.origins))
    if operation.body is None:
        call = f"{operation.kind}({', '.join(sorted(operation.reads))})"
        yield f"{', '.join(operation.writes)} = {call}  # {operation.name}: {ops}".rstrip(": ")
        return
    ranges = ", ".join(f"{name}={size}" for name, size in operation.ranges.items())
    yield f"def {operation.name}({ranges}):  # {operation.kind}: {ops}".rstrip(": ")
    for name, block in operation.blocks.items():
        yield f"    def {name}():"
        yield from (f"        {line}" for line in _statements(block, operation))
    yield from (f"    {line}" for line in _statements(operation.body, operation))


def _statements(graph: fx.Graph, operation: IrOperation) -> Iterator[str]:
    def show(value: Any) -> str:
        is_index = getattr(value, "target", None) == "get_index"
        return str(operation.indices[value.args[0]]) if is_index else repr(value)

    for step in graph.nodes:
        if step.op in ("call_method", "call_module", "call_function") and step.target != "get_index":
            is_op = step.op == "call_method"
            arguments = [*map(show, step.args[is_op:]), *(f"{key}={show(v)}" for key, v in step.kwargs.items())]
            callee = f"ops.{step.target}" if is_op else getattr(step.target, "__name__", step.target)
            yield f"{f'{step.name} = ' if step.users else ''}{callee}({', '.join(arguments)})"
        elif step.op == "output" and graph is not operation.body:
            yield f"return {step.args[0]!r}"
