"""How a compilation, its kernels and its findings show themselves. Long lists are cut to their largest entries."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from toolkit.records import display
from toolkit.records.compilation import CompilationRecord
from toolkit.records.kernel import Finding, KernelRecord, MemoryAccess
from toolkit.views import code, layout, markup, plain
from toolkit.views.plain import count, size

COLUMNS = (
    "name",
    "graph",
    "kind",
    "launches",
    "bytes_moved",
    "grid",
    "config",
    "registers",
    "spills",
    "shared_bytes",
    "occupancy",
    "load_bytes",
    "atomic_adds",
    "findings",
    "guessed",
)
MOST_KERNELS, MOST_FINDINGS, MOST_NAME = 12, 6, 56
BASIS = {
    "only": "the only candidate",
    "guessed": "guessed; a GPU would time the candidates",
    "timed": "the fastest on the GPU",
    "chosen": "as you chose",
    "tuned": "the winner of a tuning",
}


def kernel_row(kernel: KernelRecord) -> dict[str, Any]:
    """`load_bytes` is the width of the load that moves most."""
    row: dict[str, Any] = dict.fromkeys(COLUMNS)
    row |= {name: getattr(kernel, name) for name in ("name", "graph", "kind", "bytes_moved", "grid", "atomic_adds")}
    row |= {"launches": len(kernel.launches), "config": settings(kernel.config)}
    row["findings"] = ", ".join(dict.fromkeys(finding.code for finding in kernel.findings))
    row["guessed"] = ", ".join([*kernel.guessed, *["the config"] * (kernel.config_basis == "guessed")])
    if binary := kernel.binary:
        row |= {name: getattr(binary, name) for name in ("registers", "spills", "shared_bytes")}
        row["occupancy"] = binary.occupancy.fraction
        moved = {access.line: access.bytes for access in kernel.accesses if access.kind == "load"}
        loads = [(moved.get(width.line, 0), width.bytes) for width in binary.widths if width.kind == "load"]
        row["load_bytes"] = max(loads)[1] if loads else None
    return row


def settings(config: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in config.items())


def total_bytes(c: CompilationRecord) -> int:
    return sum(kernel.bytes_moved * len(kernel.launches) for kernel in c.kernels)


def guesses(c: CompilationRecord) -> list[str]:
    choices = Counter(choice.op for graph in c.graphs for choice in graph.choices if choice.guessed)
    configs = sum(kernel.config_basis == "guessed" for kernel in c.kernels)
    found = [*c.guesses, *(f"the backend or template of {count(n, f'{op} call')}" for op, n in choices.items())]
    return found + [f"the launch config of {count(configs, 'kernel')} (the first candidate)"] * bool(configs)


def short_name(name: str) -> str:
    """A fused kernel's name lists all its ops. The ends tell kernels apart."""
    return name if len(name) <= MOST_NAME else f"{name[: MOST_NAME - 19]}...{name[-16:]}"


def title(c: CompilationRecord) -> str:
    return f"{c.function} for {c.platform.card}{f' ({provenance(c)})' * bool(provenance(c))}"


def provenance(c: CompilationRecord) -> str:
    if c.lacks:
        return "read from Inductor's files"
    return "" if c.target is None else "compiled on the GPU" if c.on_card else "generated with no GPU"


def totals(c: CompilationRecord) -> str:
    launches = sum(len(kernel.launches) for kernel in c.kernels)
    calls = Counter(call.name.removeprefix("torch.ops.") for graph in c.graphs for call in graph.extern_calls)
    parts = [count(len(c.graphs), "graph"), count(len(c.kernels), "kernel")]
    parts[1] += f" in {launches:,} launch{'es' * (launches != 1)}" * (launches != len(c.kernels))
    parts.append(f"{size(total_bytes(c))} moved (estimated)")
    if calls:
        named = ", ".join(name + f" x{times}" * (times > 1) for name, times in calls.most_common(4))
        parts.append(f"{count(calls.total(), 'extern call')} ({named}{', ...' * (len(calls) > 4)})")
    return ", ".join(parts)


def _kernel_table(c: CompilationRecord) -> list[layout.Fragment]:
    ranked = sorted(enumerate(c.kernels), key=lambda pair: -pair[1].bytes_moved * len(pair[1].launches))
    shown = ranked[:MOST_KERNELS] if len(ranked) > MOST_KERNELS else list(enumerate(c.kernels))
    rows = []
    for at, kernel in shown:
        row = kernel_row(kernel)
        cells = {"#": at, "kernel": short_name(kernel.name), "graph": kernel.graph if len(c.graphs) > 1 else None}
        cells["launches"] = row["launches"] if any(len(k.launches) > 1 for k in c.kernels) else None
        cells |= {"moves": size(kernel.bytes_moved), "vectorised": kernel.vectorised}
        cells |= {"registers": row["registers"], "spills": row["spills"]}
        cells["occupancy"] = None if row["occupancy"] is None else f"{row['occupancy']:.0%}"
        cells["loads"] = None if row["load_bytes"] is None else f"{row['load_bytes']} B"
        cells["findings"] = "does not compile" if kernel.failure else row["findings"]
        rows.append(cells)
    rest = f"The {len(shown)} of {len(ranked)} kernels that move most; .table() has all." * (len(shown) < len(ranked))
    return [layout.table(*plain.filled_columns(rows)), layout.note(rest)]


def _shown_findings(findings: Sequence[Finding]) -> tuple[list[Finding], str]:
    """When there are many, the first of each code."""
    if len(findings) <= MOST_FINDINGS:
        return list(findings), ""
    first: dict[str, Finding] = {}
    for finding in findings:
        first.setdefault(finding.code, finding)
    counts = ", ".join(f"{times} {name}" for name, times in Counter(f.code for f in findings).items())
    return list(first.values()), f"The first of each kind, of {counts}; .findings has all."


def _where(finding: Finding) -> str:
    place = finding.place if finding.place and str(finding.place) not in finding.cause else None
    return "; ".join(filter(None, [short_name(finding.kernel or ""), str(place or "")]))


def guess_note(c: CompilationRecord) -> str:
    if c.lacks:
        return f"Not in these files: {'; '.join(c.lacks)}."
    found = guesses(c)
    rest = f"; and {len(found) - 3} more in .guesses" * (len(found) > 3)
    return f"Guessed: {'; '.join(found[-3:])}{rest}." if found else ""


@display.text.register
def _finding_text(finding: Finding) -> str:
    return str(finding) + (f" [{where}]" if (where := _where(finding)) else "")


@display.html.register
def _finding_html(finding: Finding) -> str:
    where = markup.join([Markup("<br>"), markup.tag("small", _where(finding))]) if _where(finding) else None
    parts = markup.tag("code", finding.code), f" {finding.cause} ", markup.tag("i", f"Try: {finding.advice}"), where
    return markup.tag("p", markup.tag("b", f"{finding.at_stake} ") if finding.at_stake else None, *parts)


def finding_fragment(finding: Finding) -> layout.Fragment:
    return layout.Fragment(repr(finding), _finding_html(finding))


@layout.register
def _compilation(c: CompilationRecord) -> layout.Layout:
    findings, more = _shown_findings(c.findings)
    notes = list(filter(None, [more, guess_note(c)]))
    versions = f"torch {c.platform.torch}, Triton {c.platform.triton}."
    failures = [f"{short_name(k.name)} does not compile: {k.failure}" for k in c.kernels if k.failure][:3]
    return title(c), [
        layout.paragraph(totals(c)),
        *(_kernel_table(c) if c.kernels else ()),
        *map(layout.verbatim, failures),
        *map(finding_fragment, findings),
        layout.Fragment("\n".join(notes), markup.note(" ".join([*notes, versions]))),
    ]


def _facts(k: KernelRecord) -> list[tuple[str, str]]:
    facts = {
        "from": ", ".join(dict.fromkeys(origin.decomposed_from or origin.op for origin in k.origins)),
        "moves": f"{size(k.bytes_moved)} a launch (estimated)",
        "hints": ", ".join(filter(None, [settings(k.size_hints), *k.autotune_hints])),
        "config": f"{settings(k.config)} ({BASIS[k.config_basis]})" if k.config else "",
        "grid": " x ".join(map(str, k.grid or ())),
        "guessed": ", ".join(k.guessed),
        "atomic adds": str(k.atomic_adds or ""),
        "bounds checks": str(len(k.bounds_checks) or ""),
        "vectorised": plain.cell(k.vectorised),
        "fails": k.failure or "",
    }
    if b := k.binary:
        facts["uses"] = f"{b.registers} registers, {count(b.spills, 'spill')}, {size(b.shared_bytes)} of shared memory"
        facts["occupancy"] = f"{b.occupancy.fraction:.0%}, limited by {b.occupancy.limited_by} (calculated)"
    return [(name, value) for name, value in facts.items() if value]


@display.text.register
def _kernel_text(k: KernelRecord) -> str:
    facts = [f"  {name:13} {value}" for name, value in _facts(k)]
    return "\n".join([f"{k.name} ({k.kind})", *facts, *map(str, k.findings)])


@display.html.register
def _kernel_html(k: KernelRecord) -> str:
    left = {"style": "text-align:left"}
    rows = [markup.tag("tr", markup.tag("th", name, **left), markup.tag("td", v, **left)) for name, v in _facts(k)]
    return markup.panel(
        f"{k.name} ({k.kind})",
        markup.tag("table", *rows, style="margin-left:0"),
        *map(_finding_html, k.findings),
        markup.details("source", code.block(k.source, "cpp" if k.is_cpp else "python")),
    )


@display.text.register
def _access_text(access: MemoryAccess) -> str:
    ranges = ", ".join(f"{name} < {length}" for name, length in access.ranges.items())
    return f"{access.kind} {access.argument}[{access.expression or '...'}]{f' for {ranges}' * bool(ranges)}"
