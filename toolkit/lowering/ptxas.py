"""Checking inline assembly with the real assembler, before any kernel is generated. No GPU is needed."""

import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from toolkit._seam.triton import assembler
from toolkit.lowering import asm_text, dtypes
from toolkit.lowering.asm_call import AsmCall
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.ir import Program

# Where no GPU is named, the text has to suit only one of these.
_ANY_GPU = (90, 100, 120, 80)


def check(program: Program, device: torch.device | None) -> None:
    """Raise unless the GPU of `device` can run the program's assembly. For a CPU or no device, any GPU will do."""
    for expr in program.assembly:
        _check(program.name, expr.data.call, device)


def _check(op: str, call: AsmCall, device: torch.device | None) -> None:
    gpu = assembler.architecture(device) if device is not None and device.type == "cuda" else None
    amd = asm_text.is_amd(call.text, call.constraints)
    if gpu is not None and amd != isinstance(gpu, str):
        written, target = ("AMDGCN", f"NVIDIA's sm_{gpu}") if amd else ("PTX", f"AMD's {gpu}")
        raise DefinitionError(f"{op}: the assembly is {written}, and the target is {target}. Write a version for it.")
    capabilities = () if amd else _ANY_GPU if gpu is None else (gpu,)
    if capabilities and all(rejection(call, each) for each in capabilities):
        operands = ", ".join(map(dtypes.name, call.inputs)) + " -> " + ", ".join(map(dtypes.name, call.outputs))
        target = "" if gpu is None else f" for sm_{gpu}"
        raise DefinitionError(
            f"{op}: ptxas refuses the assembly{target}: {rejection(call, capabilities[0])}\n"
            f"  The operands are {operands}, with constraints {call.constraints!r} and pack={call.pack}."
        )


@functools.cache
def rejection(call: AsmCall, capability: int) -> str | None:
    """Why ptxas refuses the assembly, with the statement at fault. None if it accepts it."""
    if (found := assembler.ptxas(capability)) is None:
        return None
    tool, architecture, version = found
    widths = [asm_text.WIDTHS[register.letter] for register in asm_text.registers(call.constraints)]
    head = [f".version {version}", f".target {architecture}", ".address_size 64", ".visible .entry check() {"]
    head += [f".reg .b{width} %operand{k};" for k, width in enumerate(widths)]
    statements = re.findall(r"[^;]*;|[^;]+$", call.text)
    body = [asm_text.OPERAND.sub(lambda m: "$" if m[0] == "$$" else f"%operand{m[1] or m[2]}", s) for s in statements]
    with tempfile.TemporaryDirectory(prefix="toolkit-ptxas-") as folder:
        source = Path(folder, "check.ptx")
        source.write_text("\n".join([*head, *body, "ret;", "}", ""]))
        command = [tool, "-O0", f"--gpu-name={architecture}", str(source), "-o", os.devnull]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=False)
    if run.returncode == 0:
        return None
    errors = re.findall(r"line (\d+); (?:error|fatal)\s*: (.*)", run.stderr)
    if not errors:
        return run.stderr.replace(folder + os.sep, "").strip()[:300]
    reasons = dict.fromkeys(reason.replace("%operand", "$") for line, reason in errors if line == errors[0][0])
    at = int(errors[0][0]) - len(head) - 1
    hint = " Is a ; or a } missing?" if at >= len(statements) else ""
    statement = statements[max(min(at, len(statements) - 1), 0)].strip()
    return f"{'; '.join(list(reasons)[:3])}.{hint}\n  in: {statement:.200}"
