"""Inductor's scheduler: its IR before and after fusion, the fusions that it refused, and its extern calls."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch._inductor import debug, dependencies, ir, scheduler
from torch._inductor.virtualized import V

from toolkit._seam.inductor.watching import origins, sizes
from toolkit._seam.patching import Patches
from toolkit.records.compilation import ExternCall, Refusal, Step
from toolkit.records.drafts import GraphDraft

_LIBRARY = re.compile(r"(^|[._])(\w*mm|addmv|mv|dot|\w*conv\w*|\w*attention\w*|\w*linear\w*|\w*rnn\w*)($|[._])")


def watch_scheduler(patches: Patches, known: origins.Origins, draft: Callable[[], GraphDraft]) -> None:
    refused: dict[Any, list[tuple[str, str, str]]] = {}
    pairs: dict[int, tuple[str, str]] = {}  # WhyNoFuse has slots, and on some versions keeps only joined names

    @patches.around(debug, "log_ir_pre_fusion")
    def before(original: Any, nodes: list[Any]) -> None:
        draft().ir_before.append(_ir_text(nodes, known))
        original(nodes)

    @patches.around(debug, "log_ir_post_fusion")
    def after(original: Any, nodes: list[Any]) -> None:
        draft().ir_after.append(_ir_text(nodes, known))
        draft().refusals += _still_apart(refused.pop(V.graph, []), nodes, draft())
        draft().steps += _schedule(nodes, known, len(draft().steps))
        original(nodes)

    @patches.around(scheduler.WhyNoFuse, "__init__")
    def consider(original: Any, why: Any, first: Any, second: Any) -> None:
        original(why, first, second)
        pairs[id(why)] = first.get_first_name(), second.get_first_name()

    @patches.around(scheduler.WhyNoFuse, "__call__")
    def refuse(original: Any, why: Any, reason: str, *args: Any) -> None:
        refused.setdefault(V.graph, []).append((*pairs[id(why)], reason % args))
        original(why, reason, *args)

    @patches.around(scheduler.Scheduler, "codegen_extern_call")
    def call(original: Any, self: Any, node: Any) -> None:
        if origins.is_call(node.node):
            name = origins.call_name(node.node)
            draft().extern_calls.append(ExternCall(name, _kind(node.node, name), draft().name, known.maker(node.node)))
        original(self, node)

    @patches.around(scheduler.Scheduler, "codegen")
    def finish(original: Any, self: Any) -> None:
        original(self)
        # A mixed-order reduction leaves partial results, and writes the ATen call that ends them as a line of text.
        for line in V.graph.wrapper_code.lines:
            if isinstance(line, str) and (found := re.search(r"= workspace\w*\[.*\.(\w+)\(dim=0", line)):
                draft().extern_calls.append(ExternCall(f"torch.{found[1]}", "final reduction", draft().name))


def _kind(call: Any, name: str) -> str:
    if isinstance(call, ir.RandomSeeds):
        return "seeds"
    if isinstance(call, (ir.DeviceCopy, ir.InplaceCopyFallback)):
        return "copy"
    built_in = name.startswith(("extern_kernels.", "torch.ops.aten.", "aten.", "torch.ops.mkl", "torch.ops.onednn"))
    return "library" if built_in and _LIBRARY.search(name) and "convert" not in name else "fallback"


def _schedule(nodes: list[Any], known: origins.Origins, first: int) -> list[Step]:
    maker = {name: at for at, node in enumerate(nodes, first) for name in node.get_buffer_names()}
    steps = []
    for at, node in enumerate(nodes, first):
        parts = node.get_nodes()
        is_call = origins.is_call(parts[0].node)
        behind = [known.maker(parts[0].node)] if is_call else known.behind([part.node for part in parts])
        read = (dep.name for dep in node.unmet_dependencies if not isinstance(dep, dependencies.WeakDep))
        steps.append(
            Step(
                tuple(dict.fromkeys(part.get_name() for part in parts)),
                tuple(origin.node for origin in behind if origin),
                origins.call_name(parts[0].node) if is_call else "",
                tuple(sorted({maker[name] for name in read if name in maker} - {at})),
            )
        )
    return steps


def _still_apart(refused: list[tuple[str, str, str]], nodes: list[Any], draft: GraphDraft) -> list[Refusal]:
    """One refusal for each pair of final nodes. Those that a later round overcame are dropped."""
    home = {name: at for at, node in enumerate(nodes) for name in node.get_operation_names()}
    last: dict[tuple[int, int], str] = {}
    for first, second, reason in refused:
        if first in home and second in home and home[first] != home[second]:
            last[min(home[first], home[second]), max(home[first], home[second])] = reason
    touched = [sizes.bytes_by_buffer(node) for node in nodes]
    refusals = []
    for (a, b), reason in sorted(last.items()):
        shared = {name: min(size, touched[b][name]) for name, size in touched[a].items() if name in touched[b]}
        first_names = nodes[a].get_operation_names()
        between = (n for n in nodes[a + 1 : b] if n.is_extern() and n.get_name() in nodes[b].ancestors)
        refusals.append(
            Refusal(
                tuple(first_names),
                tuple(nodes[b].get_operation_names()),
                reason,
                sum(shared.values()),
                tuple(draft.tensor_name(name) for name in sorted(shared, key=lambda name: -shared[name])),
                any(node.ancestors & first_names for node in between),
            )
        )
    return refusals


def _ir_text(nodes: list[Any], known: origins.Origins) -> str:
    """Inductor's own dump generates every kernel once more, and is ten times as long. This has the loops alone."""
    blocks = []
    for node in nodes:
        parts = node.get_nodes()
        lines = [line for part in parts for line in _operation(part, known)]
        if len(parts) > 1:
            lines = [f"with fused({', '.join(part.get_name() for part in parts)}):", *(f"    {s}" for s in lines)]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _operation(node: Any, known: origins.Origins) -> Iterator[str]:
    kind = type(node.node.data if isinstance(node.node, ir.ComputedBuffer) else node.node).__name__
    ops = ", ".join(dict.fromkeys(origin.decomposed_from or origin.op for origin in known.behind([node.node])))
    body = node._body if isinstance(node, scheduler.SchedulerNode) else None
    if body is None:
        callee = origins.call_name(node.node) if origins.is_call(node.node) else kind
        reads = ", ".join(sorted({dep.name for dep in node.read_writes.reads}))
        yield f"{', '.join(node.get_buffer_names())} = {callee}({reads})  # {node.get_name()}: {ops}".rstrip(": ")
        return
    ranges = ", ".join(f"{name}={size}" for name, size in body.var_ranges.items())
    yield f"def {node.get_name()}({ranges}):  # {kind}: {ops}".rstrip(": ")
    for name, block in body.subblocks.items():
        yield f"    def {name}():"
        yield from (f"        {line}" for line in _steps(block, body))
    yield from (f"    {line}" for line in _steps(body.root_block, body))


def _steps(block: Any, body: Any) -> Iterator[str]:
    def show(value: Any) -> str:
        is_index = getattr(value, "target", None) == "get_index"
        return str(body.indexing_exprs[value.args[0]]) if is_index else repr(value)

    for step in block.graph.nodes:
        if step.op in ("call_method", "call_module", "call_function") and step.target != "get_index":
            is_op = step.op == "call_method"
            arguments = [*map(show, step.args[is_op:]), *(f"{key}={show(v)}" for key, v in step.kwargs.items())]
            callee = f"ops.{step.target}" if is_op else getattr(step.target, "__name__", step.target)
            yield f"{f'{step.name} = ' if step.users else ''}{callee}({', '.join(arguments)})"
        elif step.op == "output" and block is not body.root_block:
            yield f"return {step.args[0]!r}"
