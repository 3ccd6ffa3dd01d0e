"""The stages of a graph and of a kernel as rows to show side by side, each with a link to its counterparts."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from toolkit.records.compilation import GraphRecord
from toolkit.records.kernel import KernelRecord

GRAPH_STAGES = ("python", "fx", "ir", "wrapper")

_DEBUG_LINE = re.compile(r"\s*(#loc\d* =|!\d+ =|\.loc\s|\.file\s|//## File|\$L__(tmp|func_)|\.L(tmp|func_)|\.cfi_|$)")
_DEBUG_SECTION = re.compile(r"\s*\.section\s+\.debug")
_DEBUG_SUFFIX = re.compile(r' loc\((?:"[^"]*"\(#loc\d*\)|#loc\d*|unknown)\)|,? !dbg !\d+')
_OPCODE = re.compile(r"\s*(?:/\*[0-9a-f]+\*/\s*)?(?:@!?%?\w+\s+)?([A-Za-z][\w.:]*)(?<!:)(?:\s|;|$)")
_MOST_COMPARISONS = 4_000_000


class StageRow(NamedTuple):
    """`link` is a line of the kernel's source, or the graph nodes that the row stands for."""

    number: int | None
    text: str
    link: int | Sequence[str] | None = None


def without_debug_info(rows: Iterable[StageRow]) -> list[StageRow]:
    """A compiled stage less its line tables, which the links replace. Rows keep their numbers."""
    kept, in_debug_section = [], False
    for row in rows:
        if row.text.lstrip().startswith((".section", ".text", ".amdgpu_metadata")):
            in_debug_section = bool(_DEBUG_SECTION.match(row.text))
        if not in_debug_section and not _DEBUG_LINE.match(row.text):
            text = _DEBUG_SUFFIX.sub("", row.text).expandtabs(2).rstrip()
            kept.append(row._replace(text=re.sub(r"^ +(/\*[0-9a-f]+\*/) {3,}", r"\1  ", text)))
    return kept


def graph_rows(graph: GraphRecord, kernels: Sequence[KernelRecord], stage: str) -> list[StageRow]:
    """One of GRAPH_STAGES. `kernels` are the graph's own."""
    if stage == "python":
        return _python(graph)
    if stage == "fx":
        return _fx(graph)
    return _loops(graph) if stage == "ir" else _wrapper(graph, kernels)


def _python(graph: GraphRecord) -> list[StageRow]:
    """A record holds the lines that made a node, and no others."""
    files: dict[str, dict[tuple[int, str], list[str]]] = {}
    for node in graph.nodes:
        if place := node.place:
            files.setdefault(place.file, {}).setdefault((place.line, place.text), []).append(node.node)
    rows = []
    for file, lines in files.items():
        rows += [StageRow(None, f"# {file}"), *(StageRow(*line, nodes) for line, nodes in sorted(lines.items()))]
    return rows or [StageRow(None, "# No line of Python is recorded for this graph.")]


def _fx(graph: GraphRecord) -> list[StageRow]:
    known, prefix, rows = {node.node for node in graph.nodes}, "", []
    for number, text in enumerate(graph.fx.splitlines(), 1):
        if number > 1 and (subgraph := re.match(r"def (\w+)\(", text)):
            prefix = f"{subgraph[1]}."
        name = prefix + found[1] if (found := re.match(r"    (\w+)", text)) else ""
        rows.append(StageRow(number, text, [name] if name in known else None))
    return rows


def _loops(graph: GraphRecord) -> list[StageRow]:
    nodes = {operation: step.nodes for step in graph.steps for operation in step.operations}
    rows, current = [], None
    for number, text in enumerate(graph.ir_after.splitlines(), 1):
        if found := re.search(r"(?:^with fused\(|^\s*def |  # )(\w*op\d+)\b", text):
            current = nodes.get(found[1])
        rows.append(StageRow(number, text, current if text else None))
    return rows


def _wrapper(graph: GraphRecord, kernels: Sequence[KernelRecord]) -> list[StageRow]:
    """From the first function that launches. The kernels' own text, above it, is a stage of its own."""
    calls = {kernel.name: [launch.nodes for launch in kernel.launches] for kernel in kernels}
    for step in graph.steps:
        calls.setdefault(step.call, []).append(step.nodes)
    lines = graph.wrapper.splitlines()
    start = next((at for at, text in enumerate(lines) if text.startswith("async_compile.wait(")), 0)
    rows = []
    for number, text in enumerate(lines[start:], start + 1):
        called = re.match(r"\s+(?:\w+ = )?([\w.]+?)(?:\.run)?\(", text)
        waiting = calls.get(called[1]) if called else None
        rows.append(StageRow(number, text, waiting.pop(0) if waiting else None))
    return rows


def line_nodes(kernel: KernelRecord, graph: GraphRecord | None) -> list[list[str]]:
    """For each line of the source, its graph node in every launch that is made of the same ops as the first."""
    ops = {node.node: node.op for node in graph.nodes} if graph else {}
    twins: dict[str, list[str]] = {}
    for launch in kernel.launches[1:]:
        first = kernel.launches[0].nodes
        if [ops.get(node) for node in launch.nodes] == [ops.get(node) for node in first]:
            for ours, theirs in zip(first, launch.nodes, strict=True):
                twins.setdefault(ours, []).append(theirs)
    origins = map(kernel.origin_of, range(1, len(kernel.line_origins) + 1))
    return [[origin.node, *twins.get(origin.node, ())] if origin else [] for origin in origins]


def numbered(text: str) -> list[StageRow]:
    return [StageRow(number, line) for number, line in enumerate(text.splitlines(), 1)]


def opcode(text: str) -> str:
    """The instruction of a line of assembly; "" for a directive, label or comment."""
    return found[1] if (found := _OPCODE.match(text)) else ""


def aligned(
    left: Sequence[StageRow], right: Sequence[StageRow], assembly: bool = False
) -> list[tuple[StageRow, StageRow, bool]]:
    """Rows in pairs, padded with blanks, and whether they differ. Assembly is compared by its instructions alone."""
    # A rewrite prints its kernel anew, with other spaces inside a line.
    key = opcode if assembly else lambda text: re.sub(r"(?<=\S) +", "", text)
    a, b = ([key(row.text) for row in side] for side in (left, right))
    matcher = difflib.SequenceMatcher(None, a, b, autojunk=len(a) * len(b) > _MOST_COMPARISONS)
    return [
        (ours, theirs, kind != "equal")
        for kind, i, end_i, j, end_j in matcher.get_opcodes()
        for ours, theirs in zip_longest(left[i:end_i], right[j:end_j], fillvalue=StageRow(None, ""))
    ]


def instruction_counts(left: Sequence[StageRow], right: Sequence[StageRow]) -> list[tuple[str, int, int]]:
    """The total, then the instructions whose counts differ, largest difference first."""
    a, b = (Counter(filter(None, (opcode(row.text) for row in side))) for side in (left, right))
    differing = sorted((name for name in a | b if a[name] != b[name]), key=lambda name: -abs(a[name] - b[name]))
    return [("instructions", a.total(), b.total()), *((name, a[name], b[name]) for name in differing)]
