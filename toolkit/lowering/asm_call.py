"""One call of inline assembly as Triton code: inside one of Inductor's kernels, or as a kernel of its own."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from toolkit._seam.inductor.lowering.triton_ops import triton_type
from toolkit._seam.triton import assembler

_BLOCK = 1024


class AsmCall(NamedTuple):
    """The arguments of one `tl.inline_asm_elementwise`, with the dtypes that its registers hold."""

    text: str
    constraints: str
    inputs: tuple[torch.dtype, ...]
    outputs: tuple[torch.dtype, ...]
    pack: int
    is_pure: bool

    def statements(self, operands: list[str], results: list[str], may_be_short: bool) -> list[str]:
        """Triton code that assigns `results`. No backslash appears, since torch versions escape them differently."""
        text = f'"""{self.text} """' if "\n" in self.text else f"'{self.text}'"
        types = ", ".join(map(triton_type, self.outputs))
        options = f"dtype={f'({types})' if len(results) > 1 else types}, is_pure={self.is_pure}, pack={self.pack}"

        def call(values: list[str]) -> list[str]:
            arguments = f"{text}, '{self.constraints}', [{', '.join(values)}], {options}"
            return f"{', '.join(results)} = tl.inline_asm_elementwise({arguments})".split("\n")

        if self.pack == 1 or not may_be_short:
            return call(operands)
        # Triton aborts on a block of fewer elements than `pack`. There, each element fills a whole pack.
        repeats = range(self.pack.bit_length() - 1)
        joined = [functools.reduce(lambda value, _: f"tl.join({value}, {value})", repeats, each) for each in operands]
        short = call(joined) + [f"{result} = tl.split({result})[0]" for result in results for _ in repeats]
        long_enough = " or ".join(f"{operand}.numel >= {self.pack}" for operand in operands)
        return [f"if {long_enough}:", *(f"    {s}" for s in call(operands)), "else:", *(f"    {s}" for s in short)]

    def launch(self, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run the assembly on a GPU. The operands have one shape."""
        first = operands[0]
        outputs = [torch.empty(first.shape, dtype=dtype, device=first.device) for dtype in self.outputs]
        with torch.cuda.device(first.device):
            blocks = (first.numel() + _BLOCK - 1) // _BLOCK
            kernel_of(self)[(blocks,)](*(operand.contiguous() for operand in operands), *outputs, first.numel())
        return outputs


@functools.cache
def kernel_of(call: AsmCall) -> Any:
    """A Triton kernel that applies `call` to contiguous tensors."""
    inputs, outputs = [f"in{k}" for k in range(len(call.inputs))], [f"out{k}" for k in range(len(call.outputs))]
    body = [
        f"index = tl.program_id(0).to(tl.int64) * {_BLOCK} + tl.arange(0, {_BLOCK})",
        *(f"{name} = tl.load({name}_ptr + index, index < count)" for name in inputs),
        *call.statements(inputs, outputs, may_be_short=False),
        *(f"tl.store({name}_ptr + index, {name}, index < count)" for name in outputs),
    ]
    parameters = ", ".join(f"{name}_ptr" for name in inputs + outputs)
    header = ["import triton", "import triton.language as tl", "@triton.jit", f"def kernel({parameters}, count):"]
    return assembler.load("\n".join([*header, *(f"    {line}" for line in body), ""])).kernel
