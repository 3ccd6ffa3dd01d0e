"""Why a kernel or a program is slow or wrong. Each rule reads records alone; docs/findings.md states their thresholds.

A kernel rule takes a KernelRecord and its Target and yields Findings. Add one to KERNEL_RULES.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from toolkit.codegen import offsets
from toolkit.codegen.work import work_of_kernel
from toolkit.records.compilation import CompilationRecord
from toolkit.records.kernel import Finding, KernelRecord, MemoryAccess, Place
from toolkit.records.roofline import rates_of
from toolkit.records.target import TARGETS, Target
from toolkit.views.plain import count, size

NARROW_BYTES = 4  # 8-byte accesses still come close to the bandwidth
MINOR_SHARE = 0.1  # an access with less of the kernel's bytes is not worth a finding
REREAD_ROW_BYTES = 32 << 10  # the rows of an SM's resident blocks then outgrow its L1
LOW_OCCUPANCY = 0.25
BUSY_BLOCK_BYTES = 64 << 10  # a block that moves less is done in about the time of a launch
FUSABLE_SHARE = 0.25
TRIFLE_SHARE = 0.002  # of the estimated time of the whole call
_ALWAYS_FIRST = ("int32-overflow", "graph-break")
# Namespaces of ops that communicate between GPUs, which no lowering could replace.
_COLLECTIVE = re.compile(r"(torch\.ops\.)?(_?c10d\w*|_dtensor|symm_mem)\.")


def narrow_access(kernel: KernelRecord, target: Target) -> Iterator[Finding]:
    if kernel.binary is None:
        return
    told: set[str] = set()
    for access in sorted(kernel.accesses, key=lambda access: (access.kind != "load", -access.bytes)):
        widths = [w for w in kernel.binary.widths if (w.line, w.kind) == (access.line, access.kind)]
        widest = max((width.bytes for width in widths), default=16)
        # A thread with one element has nothing to merge, however aligned it is.
        mergeable = access.kind != "atomic" and sum(width.count for width in widths) > 1
        if widest > NARROW_BYTES or not mergeable or share(kernel, access) < MINOR_SHARE:
            continue
        cause, advice = obstacle_of(kernel, access)
        if cause and access.argument not in told and not (access.kind == "store" and told):
            told.add(access.argument)
            what = f"{kernel.describe(access.argument)} is {'read' if access.kind == 'load' else 'written'}"
            text = f"{what} with {widest}-byte {access.kind}s at line {access.line}, where 16 are possible: {cause}."
            yield Finding("narrow-access", text, advice, argument=access.argument, line=access.line)


def share(kernel: KernelRecord, access: MemoryAccess) -> float:
    """A stencil reads one tensor in many places, so all accesses to it count together."""
    same = sum(a.bytes for a in kernel.accesses if (a.argument, a.kind) == (access.argument, access.kind))
    return same / max(kernel.bytes_moved, 1)


def obstacle_of(kernel: KernelRecord, access: MemoryAccess) -> tuple[str, str]:
    pointer = next((argument for argument in kernel.arguments if argument.name == access.argument), None)
    if pointer and not pointer.divisible_by_16:
        return pointer.why_not, "start the view at a multiple of 16 bytes, or clone it once outside the function."
    if access.expression:
        return access.obstacle, access.remedy
    sizes = [a for a in kernel.arguments if a.role == "size" and not (a.divisible_by_16 or a.equal_to_1)]
    if kernel.kind == "hand_written" and sizes:
        names = ", ".join(f"{argument.name} = {argument.value}" for argument in sizes[:4])
        return f"Triton has no alignment hint for {names}", "make sizes and strides multiples of 16, or constexprs."
    return "", ""


def spills(kernel: KernelRecord, target: Target) -> Iterator[Finding]:
    if kernel.binary and kernel.binary.spills:
        yield Finding(
            "spills",
            f"Each thread spills {count(kernel.binary.spills, 'register')} to memory, beyond the "
            f"{kernel.binary.registers} that it has with {_config(kernel)}.",
            "a smaller block or another number of warps (k.compile shows the effect; tk.tune searches them).",
        )


def rereads(kernel: KernelRecord, target: Target) -> Iterator[Finding]:
    passes = defaultdict(list)
    for access in kernel.accesses:
        if access.kind == "load" and access.loop and access.expression and share(kernel, access) >= MINOR_SHARE:
            passes[access.argument, access.expression].append(access)
    for (argument, _), loads in passes.items():
        times = len({load.loop for load in loads})
        if times > 1 and loads[0].row_bytes >= REREAD_ROW_BYTES:
            yield Finding(
                "rereads",
                f"{kernel.describe(argument)} is read {'twice' if times == 2 else f'{times} times'}, at lines "
                f"{' and '.join(str(load.line) for load in loads)}: each loop goes over the whole row, and a row of "
                f"{size(loads[0].row_bytes)} is unlikely to stay in L1 between them.",
                "one pass that keeps the row on chip, where it fits; or shorter rows.",
                argument=argument,
                line=loads[1].line,
            )


def low_occupancy(kernel: KernelRecord, target: Target) -> Iterator[Finding]:
    if kernel.binary is None:
        return
    used, fit = kernel.binary, kernel.binary.occupancy
    # A matmul hides latency by pipelining, and gives up occupancy for that on purpose.
    waits = kernel.grid is None or math.prod(kernel.grid) > fit.blocks * target.sms
    if not fit.blocks or (fit.fraction < LOW_OCCUPANCY and waits and "tl.dot(" not in kernel.source):
        limit = {
            "registers": f"{used.registers} registers a thread",
            "shared memory": f"{size(used.shared_bytes)} of shared memory a block",
        }.get(fit.limited_by, f"blocks of {count(used.warps, 'warp')}")
        state = f"An SM is at most {fit.fraction:.0%} full" if fit.blocks else "No block fits on an SM"
        advice = "a smaller block, or fewer stages." if fit.limited_by != "blocks" else "more warps a block."
        yield Finding("low-occupancy", f"{state} with {_config(kernel)}, because of {limit}.", advice)


def small_grid(kernel: KernelRecord, target: Target) -> Iterator[Finding]:
    blocks = math.prod(kernel.grid or (0,))
    if 0 < blocks <= target.sms // 2 and kernel.bytes_moved / blocks >= BUSY_BLOCK_BYTES:
        sizes = ", ".join(f"{name} = {value}" for name, value in kernel.sizes.items() if name.endswith("numel"))
        yield Finding(
            "small-grid",
            f"The grid has {count(blocks, 'block')} for {target.sms} SMs, and each moves "
            f"{size(kernel.bytes_moved // blocks)} while the other SMs idle ({sizes or _config(kernel)}).",
            "more rows a call, or a smaller block"
            + (", or options={'triton.cooperative_reductions': True}." if kernel.kind == "reduction" else "."),
        )


def atomics(kernel: KernelRecord, target: Target) -> Iterator[Finding]:
    for access in {a.argument: a for a in reversed(kernel.accesses) if a.kind == "atomic"}.values():
        yield Finding(
            "atomics",
            f"{kernel.describe(access.argument)} is updated atomically at line {access.line}. Updates of one address "
            "queue up, and their order, and so a float's rounding, changes from run to run.",
            "sort the indices and reduce by segment, or gather where you now scatter.",
            argument=access.argument,
            line=access.line,
        )


def int64_index(kernel: KernelRecord, target: Target) -> Iterator[Finding]:
    wide = [a for a in kernel.arguments if "numel" in a.name and a.type == "i64"]
    if wide and kernel.kind != "hand_written":
        largest = max(kernel.accesses, key=lambda access: access.bytes, default=None)
        on_data = "depends on data" in "".join(argument.value for argument in wide)
        why = "its size depends on data" if on_data else "a tensor spans 2^31 elements or more"
        yield Finding(
            "int64-index",
            f"Indices are 64-bit ({', '.join(f'{a.name} = {a.value}' for a in wide)}), because {why}. "
            "That takes more registers and instructions, above all to divide.",
            "bound the size with torch._check." if on_data else "work in chunks of under 2^31 elements.",
            argument=largest.argument if largest else wide[0].name,
        )


def int32_overflow(kernel: KernelRecord, target: Target) -> Iterator[Finding]:
    for wrap in offsets.wrapping(kernel) if kernel.kind == "hand_written" else ():
        where = f"{kernel.describe(wrap.argument)}{f' at line {wrap.line}' if wrap.line else ''}"
        if wrap.program is None:
            how = f"can wrap: it is a 32-bit product of a value known only at run time, and must reach {wrap.offset:,}"
        else:
            how = f"wraps: program {wrap.program} needs element {wrap.offset:,}, but computes it in 32 bits"
        yield Finding(
            "int32-overflow",
            f"The offset into {where} {how}. The kernel then touches the wrong memory.",
            "widen the index before it is multiplied, as in tl.program_id(0).to(tl.int64) * stride.",
            argument=wrap.argument,
            line=wrap.line,
        )


KERNEL_RULES: list[Callable[[KernelRecord, Target], Iterator[Finding]]] = [
    int32_overflow,
    narrow_access,
    spills,
    rereads,
    low_occupancy,
    small_grid,
    atomics,
    int64_index,
]


def _config(kernel: KernelRecord) -> str:
    settings = [f"{name}={value}" for name, value in kernel.config.items() if (name, value) != ("num_stages", 1)]
    return ", ".join(settings) + " (a guess: a GPU may pick another candidate)" * (kernel.config_basis == "guessed")


def of_kernel(kernel: KernelRecord, target: Target, rules: list[Any] = KERNEL_RULES) -> tuple[Finding, ...]:
    found = []
    for finding in (finding for rule in rules for finding in rule(kernel, target)):
        origin = kernel.origin_of(finding.line) or next(iter(kernel.origins), None)
        found.append(replace(finding, kernel=kernel.name, graph=kernel.graph, place=origin.place if origin else None))
    return tuple(found)


def of_compilation(compilation: CompilationRecord) -> tuple[Finding, ...]:
    """What is wrong, then graph breaks, then what is slow, by its estimated time. Trifles are left out."""
    rates = rates_of(compilation.target or TARGETS["h100"])  # only shares count
    times: dict[tuple[str | None, str | Place | None], float] = defaultdict(float)
    for kernel in compilation.kernels:
        work = work_of_kernel(kernel, kernel.origins)
        times[kernel.graph, kernel.name] += len(kernel.launches) * rates.estimate_us(work)
    for call in (call for graph in compilation.graphs for call in graph.extern_calls):
        times[call.graph, call.origin.place if call.origin else None] += rates.estimate_us(call.work)
    total = sum(times.values())

    def weight(finding: Finding) -> float:
        if finding.code in _ALWAYS_FIRST:
            return 3 - _ALWAYS_FIRST.index(finding.code)
        return times[finding.graph, finding.kernel or finding.place] / total

    own = (finding for kernel in compilation.kernels for finding in kernel.findings)
    found = *_graph_breaks(compilation), *_fallbacks(compilation), *own, *_not_fused(compilation)
    return tuple(sorted((f for f in found if weight(f) >= TRIFLE_SHARE), key=lambda finding: -weight(finding)))


def _graph_breaks(compilation: CompilationRecord) -> Iterator[Finding]:
    for found in compilation.graph_breaks:
        where = f" at {found.place}" if found.place else ""
        yield Finding(
            "graph-break",
            f"The graph breaks{where}. {found.reason}. {found.detail}".rstrip(" .") + ". Nothing fuses across a break.",
            "move that line out of the compiled function, or use torch.where or torch.cond for a branch.",
            place=found.place,
        )


def _fallbacks(compilation: CompilationRecord) -> Iterator[Finding]:
    calls = [call for graph in compilation.graphs for call in graph.extern_calls if call.kind == "fallback"]
    calls = [call for call in calls if not _COLLECTIVE.match(call.name)]
    sites = Counter((call.name, call.graph, call.origin.place if call.origin else None) for call in calls)
    for (name, graph, place), times in sites.items():
        yield Finding(
            "fallback",
            f"{name.removeprefix('torch.ops.')}{f' at {place}' if place else ''}{f' ({times} calls)' * (times > 1)} "
            "is left to its eager kernel: Inductor has no lowering for it here, so nothing fuses with it.",
            "write it with tk.define, or give it a lowering with tk.register.",
            graph=graph,
            place=place,
        )


def _not_fused(compilation: CompilationRecord) -> Iterator[Finding]:
    for graph in compilation.graphs:
        kernels = [kernel for kernel in compilation.kernels if kernel.graph == graph.name]
        home = {op: kernel for kernel in kernels for launch in kernel.launches for op in launch.operations}
        told = set()
        for refusal in graph.refusals:
            first, second = home.get(refusal.first[0]), home.get(refusal.second[0])
            if first is None or second is None or first is second or refusal.blocked or second.name in told:
                continue
            if {first.kind, second.kind} & {"hand_written", "template"} or not refusal.shared:
                continue
            if refusal.shared_bytes >= FUSABLE_SHARE * max(first.bytes_moved, second.bytes_moved):
                told.add(second.name)
                yield Finding(
                    "not-fused",
                    f"{second.name} moves {size(refusal.shared_bytes)} ({refusal.shared[0]}) that {first.name} has "
                    f"just moved. Inductor did not fuse them: {refusal.reason.rstrip('.')}"
                    f"{' (it wants the same elements in the same order)' * ('no shared data' in refusal.reason)}.",
                    "make both run over the same axes in the same order; a reduction fuses only along its own rows.",
                    second.name,
                    graph.name,
                    refusal.shared[0],
                    place=next((origin.place for origin in reversed(second.origins) if origin.place), None),
                )
