"""Inductor's scheduler: its IR before and after fusion, the fusions that it refused, and its extern calls."""

import re
from collections.abc import Callable
from typing import Any

from torch._inductor import debug, dependencies, ir, scheduler
from torch._inductor.virtualized import V

from toolkit._seam.inductor.watching import origins, sizes
from toolkit.patching import Patches
from toolkit.records.compilation import ExternCall
from toolkit.records.drafts import FusionGroup, GraphDraft, IrOperation

_LIBRARY = re.compile(r"(^|[._])(\w*mm|addmv|mv|dot|\w*conv\w*|\w*attention\w*|\w*linear\w*|\w*rnn\w*)($|[._])")


def watch_scheduler(
    patches: Patches,
    known: origins.Origins,
    draft: Callable[[], GraphDraft],
    before_fusion: Callable[[GraphDraft, list[list[IrOperation]]], None],
    after_fusion: Callable[[GraphDraft, list[FusionGroup], list[tuple[str, str, str]]], None],
) -> None:
    """`after_fusion` also gets each refusal, as two operations and a reason. Extern calls go into the draft."""
    refused: dict[Any, list[tuple[str, str, str]]] = {}
    pairs: dict[int, tuple[str, str]] = {}  # WhyNoFuse has slots, and on some versions keeps only joined names

    @patches.around(debug, "log_ir_pre_fusion")
    def before(original: Any, nodes: list[Any]) -> None:
        before_fusion(draft(), [[_operation(part, known) for part in node.get_nodes()] for node in nodes])
        original(nodes)

    @patches.around(debug, "log_ir_post_fusion")
    def after(original: Any, nodes: list[Any]) -> None:
        after_fusion(draft(), [_group(node, known) for node in nodes], refused.pop(V.graph, []))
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
    return "library" if is_library(name) else "fallback"


def is_library(name: str) -> bool:
    """Whether what a wrapper calls is a matmul, a convolution, attention or the like."""
    built_in = name.startswith(("extern_kernels.", "torch.ops.aten.", "aten.", "torch.ops.mkl", "torch.ops.onednn"))
    return bool(built_in and _LIBRARY.search(name)) and "convert" not in name


def _group(node: Any, known: origins.Origins) -> FusionGroup:
    parts = [part.node for part in node.get_nodes()]
    call = origins.call_name(parts[0]) if origins.is_call(parts[0]) else ""
    return FusionGroup(
        operations=[_operation(part, known) for part in node.get_nodes()],
        nodes=tuple(origin.node for origin in ([known.maker(parts[0])] if call else known.behind(parts)) if origin),
        call=call,
        is_extern=node.is_extern(),
        reads={dep.name for dep in node.unmet_dependencies if not isinstance(dep, dependencies.WeakDep)},
        ancestors=set(node.ancestors),
        touched=sizes.bytes_by_buffer(node),
    )


def _operation(node: Any, known: origins.Origins) -> IrOperation:
    kind = type(node.node.data if isinstance(node.node, ir.ComputedBuffer) else node.node).__name__
    kind = origins.call_name(node.node) if origins.is_call(node.node) else kind
    reads = {dep.name for dep in node.read_writes.reads}
    found = IrOperation(node.get_name(), kind, known.behind([node.node]), list(node.get_buffer_names()), reads)
    if isinstance(node, scheduler.SchedulerNode) and (body := node._body) is not None:
        found.ranges, found.indices = body.var_ranges, body.indexing_exprs
        found.body, found.blocks = body.root_block.graph, {name: block.graph for name, block in body.subblocks.items()}
    return found
