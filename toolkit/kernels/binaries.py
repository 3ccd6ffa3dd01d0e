"""What a compiled Triton kernel uses, read from its binary with no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from toolkit import elf
from toolkit._seam.triton.binaries import CompilerOutput, tool_path
from toolkit.errors import SeamError


@dataclass(frozen=True)
class Resources:
    """`spills` counts 32-bit registers stored to memory for want of room; `stack_bytes` is all local memory.

    `load_bytes` is a thread's widest plain global load: of those in loops, which move the bulk, if there are any.
    """

    registers: int
    spills: int
    stack_bytes: int
    shared_bytes: int
    warps: int
    load_bytes: int | None


@dataclass(frozen=True)
class MemoryInstruction:
    """A global "load", "store" or "atomic" at line `line` (from 0) of the PTX or AMDGCN."""

    kind: str
    width_bytes: int
    line: int


def assembly(output: CompilerOutput) -> str:
    """The PTX, or the AMDGCN."""
    return output.stages["ptx" if output.cubin else "amdgcn"]


def resources(output: CompilerOutput) -> Resources:
    """Takes milliseconds, and one more run of the assembler if the kernel has a stack."""
    text = assembly(output)
    if output.cubin:
        usage = _run_on(output.cubin, "cuobjdump", "-res-usage")
        usage = usage[max(usage.find(f"Function {output.name}:"), 0) :]
        registers, stack = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
        # Only the assembler's log tells spills from other local memory, such as the table of an exact sine.
        spills = _number(r"(\d+) bytes spill stores", output.assemble(text)[1]) // 4 if stack else 0
    else:
        keys = ("vgpr_count", "vgpr_spill_count", "private_segment_fixed_size")
        registers, spills, stack = (_number(rf"\.{key}:\s*(\d+)", text) for key in keys)
    return Resources(registers, spills, stack, output.shared_bytes, output.warps, _widest_load(text))


def _widest_load(text: str) -> int | None:
    labels: dict[str, int] = {}
    lines, loops = text.splitlines(), []
    for number, line in enumerate(lines):
        if label := _LABEL.match(line):
            labels[label[1]] = number
        elif (jump := _JUMP.search(line)) and jump[1] in labels:
            loops.append(range(labels[jump[1]], number))
    loads = [each for each in memory_instructions(text) if each.kind == "load"]
    loads = [load for load in loads if ".nc." not in lines[load.line]] or loads  # libdevice's tables, as for a sine
    looped = [load for load in loads if any(load.line in loop for loop in loops)]
    return max((load.width_bytes for load in looped or loads), default=None)


def sass(output: CompilerOutput) -> str:
    """AMDGCN, or SASS with a `//## File "...", line N` comment before each source line's. Takes about half a second."""
    cubin, text = output.cubin, assembly(output)
    if not cubin:
        return text
    # Newer LLVMs number the lines of an inline asm block as if they were source lines, which puts a load down
    # to the line after its own. Without those markers the code is the same, and the line table right.
    if (ptx := _at_callers(_ASM_BLOCK.sub(lambda block: _MARKER.sub("", block[0]), text))) != text:
        relabelled, _ = output.assemble(ptx)
        cubin = relabelled if _code(relabelled) == _code(cubin) else cubin
    return _run_on(cubin, "nvdisasm", "--print-code", "--print-line-info-inline")


def _at_callers(ptx: str) -> str:
    """Older LLVMs name the line that called an inlined library function in a comment alone, which ptxas drops."""
    files = {name: number for number, name in re.findall(r'\.file\s+(\d+) "(?:[^"]*/)?([^"/]+)"', ptx)}

    def at_caller(marker: re.Match[str]) -> str:
        frames = re.findall(r"([^\s/]+):(\d+):(\d+)", marker[1])
        own = next((frame for frame in frames if frame[0] == frames[-1][0] and frame[0] in files), None)
        return f".loc {files[own[0]]} {own[1]} {own[2]}" if own else marker[0]

    return re.sub(r"\.loc\s+\d+ \d+ \d+\s*//(.*@\[.*)", at_caller, ptx)


def _code(cubin: bytes) -> list[bytes]:
    return [cubin[s.offset : s.offset + s.size] for s in elf.sections(cubin) if s.flags & elf.EXECUTABLE]


_ASM_BLOCK = re.compile(r"// begin inline asm.*?// end inline asm", re.S)
_MARKER = re.compile(r"(?m)^\s*\.loc\s.*\n")
_PTX = re.compile(r"(?<![\w.])(ld|st|atom|red)((?:\.[\w:]+)*\.global(?:\.[\w:]+)*)")
_PTX_ASYNC = re.compile(r"cp\.async\.c[ag]\.shared\S*\.global\S*\s[^;]*\],\s*(\w+)")
_LABEL = re.compile(r"([$.\w]+):")
_JUMP = re.compile(r"\b(?:bra(?:\.uni)?|s_c?branch\w*)\s+([$.\w]+)")
_GCN = re.compile(r"^\s*(?:global|buffer|flat)_(load|store|atomic)_(\w+)")


def memory_instructions(text: str) -> Iterator[MemoryInstruction]:
    """The accesses to global memory in PTX or AMDGCN. Bulk (TMA) copies have no width a thread and are left out."""
    for number, line in enumerate(text.splitlines()):
        line = line.partition("//")[0]
        if found := _PTX.search(line):
            lanes = re.search(r"\.v(\d)\b", found[2])
            bits = re.search(r"\.(?:bf|[bsuf])(\d+)(x2)?$", found[2])
            if bits:
                width = int(lanes[1] if lanes else 1) * int(bits[1]) * (2 if bits[2] else 1) // 8
                yield MemoryInstruction({"ld": "load", "st": "store"}.get(found[1], "atomic"), width, number)
        elif found := _PTX_ASYNC.search(line):
            yield MemoryInstruction("load", int(found[1], 0), number)
        elif found := _GCN.match(line):
            yield MemoryInstruction(found[1], _gcn_width(found[2]), number)


def _gcn_width(suffix: str) -> int:
    if words := re.search(r"dwordx(\d)", suffix):
        return 4 * int(words[1])
    if bits := re.fullmatch(r"[biu](\d+)", suffix):
        return int(bits[1]) // 8
    return 1 if "byte" in suffix else 2 if "short" in suffix else 8 if suffix.endswith(("x2", "f64")) else 4


def _number(pattern: str, text: str) -> int:
    if (found := re.search(pattern, text)) is None:
        raise SeamError(f"The compiler's report has nothing like {pattern!r}. This Triton is not supported.")
    return int(found[1])


def _run_on(cubin: bytes, tool: str, *flags: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        run = subprocess.run([tool_path(tool), *flags, file.name], capture_output=True, text=True)
    if run.returncode:
        raise SeamError(f"{tool} cannot read this kernel's binary: {run.stderr.strip()[:300]}")
    return run.stdout
