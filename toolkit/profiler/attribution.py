"""Joining a traced step to its compilation: each call in a graph gets its kernel, its work, its module and its line."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from toolkit.codegen.work import MOVES_ONLY, work_of_kernel
from toolkit.profiler.tracing import GraphRun, StepTrace, Tracer
from toolkit.records.compilation import CompilationRecord
from toolkit.records.kernel import Origin
from toolkit.records.profile import Site, StepCall

_REDUCES = re.compile(r"\.(sum|mean|var_mean|a?max|a?min|argmax|argmin|cumsum|prepare_softmax_online)\.")


def attributed(trace: StepTrace, tracer: Tracer, compilation: CompilationRecord) -> list[StepCall]:
    kernels = {(kernel.graph or "", kernel.name): place for place, kernel in enumerate(compilation.kernels)}
    behind: dict[tuple[str, str], list[Origin]] = {}
    for graph in compilation.graphs:
        nodes = {origin.node: origin for origin in graph.nodes}
        constants: set[str] = set()
        for origin in graph.nodes:
            if constants.issuperset(origin.inputs):
                constants.add(origin.node)
        for step in graph.steps:
            origins = [nodes[node] for node in step.nodes if node in nodes]
            # A constant, such as a causal mask, is computed anew in each kernel that uses it.
            origins = [origin for origin in origins if origin.node not in constants] or origins
            behind |= {(graph.name, operation): origins for operation in step.operations}
    first_bytes: dict[int, int] = {}
    calls = []
    for at, call in enumerate(trace.calls):
        if at not in trace.scheduled:
            calls.append(replace(call, kernel=kernels.get(("", call.name)), ops=(call.name,)))
            continue
        run, operation, name = trace.scheduled[at]
        origins = behind.get((run.draft.name, operation), [])
        place, work = kernels.get((run.draft.name, name)), call.work
        if place is not None:
            known = work_of_kernel(compilation.kernels[place], origins)
            # With dynamic sizes, the record describes the kernel's first launch.
            scale = work.bytes / (first_bytes.setdefault(place, work.bytes) or 1)
            work = replace(known, operands=work.operands, bytes=min(work.bytes, round(known.bytes * scale)))
        ops = tuple(dict.fromkeys(".".join((o.decomposed_from or o.op).split(".")[:2]) for o in origins))
        site = _site(origins, run, tracer)
        calls.append(replace(call, work=work, site=site, graph=run.draft.name, kernel=place, ops=ops or (call.name,)))
    return calls


def _site(origins: Sequence[Origin], run: GraphRun, tracer: Tracer) -> Site:
    """A fused kernel belongs to its matmul, scatter or reduction, or else to the line with most nodes."""
    main = [o for o in origins if o.work or "index_put" in o.op or "scatter_" in o.op]
    main = (
        main
        or [o for o in origins if _REDUCES.search(o.op)]
        or [o for o in origins if not MOVES_ONLY.search(o.op)]
        or list(origins)
    )
    if not main or run.site.phase == "optimizer":  # its nodes are from torch's own lines
        return run.site
    (module, place), _ = Counter((origin.module, origin.place) for origin in main).most_common(1)[0]
    compiled_in = tracer.compiled_in[run.draft.number]
    if compiled_in and run.site.module and f"{module}.".startswith(f"{compiled_in}."):
        module = run.site.module + module.removeprefix(compiled_in)
    module = module or run.site.module
    return Site(module, tracer.modules.layer(module), place or run.site.place, run.site.phase)
