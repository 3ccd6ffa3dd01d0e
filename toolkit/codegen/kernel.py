"""A kernel of a compilation, which compiles itself when something asks for its binary."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from toolkit.codegen import building, findings, script
from toolkit.errors import FileError, ToolkitError
from toolkit.kernels.edits import Edit
from toolkit.processes.failures import CompileFailed
from toolkit.records import display
from toolkit.records.base import Result
from toolkit.records.code import Code, LinkedLine, Listing
from toolkit.records.kernel import STAGES, Binary, Finding, KernelRecord
from toolkit.records.target import Occupancy, Target

_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim", "kpack"}


class Kernel(Result[KernelRecord]):
    """Every field of its `record` is an attribute too: name, kind, origins, configs, grid, bytes_moved and so on.

    >>> k.registers, k.spills, k.occupancy.fraction
    >>> k.listing("sass", line=12)
    """

    def __init__(self, record: KernelRecord, target: Target | None, live: bool) -> None:
        super().__init__(record)
        self.target, self._live = target, live
        self._output: Any = None
        self._error: ToolkitError | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "record" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.record, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(name for name in dir(self.record) if not name.startswith("_"))})

    def __repr__(self) -> str:
        complete([self])
        return super().__repr__()

    def _repr_html_(self) -> str | None:
        complete([self])
        return super()._repr_html_()

    @property
    def source(self) -> Code:
        """The Triton function and its helpers, or the C++, as generated."""
        return Code(self.record.source, "cpp" if self.record.is_cpp else "python")

    @property
    def signature(self) -> "display.DataFrame":
        """A row a parameter, as it is declared to Triton. `why_not` explains a missing `divisible_by_16`."""
        columns = ["name", "type", "divisible_by_16", "equal_to_1", "mutated", "role", "value", "why_not"]
        return display.frame([asdict(argument) for argument in self.record.arguments], columns=columns)

    @property
    def indexing(self) -> "display.DataFrame":
        """A row for each load, store and atomic, with its index as a sympy expression."""
        rows = [(a.line, a.kind, a.argument, a.index, a.eviction_policy, a.bytes) for a in self.record.accesses]
        return display.frame(rows, columns=["line", "kind", "argument", "offset", "eviction_policy", "bytes"])

    @property
    def eviction_policies(self) -> dict[str, tuple[str, ...]]:
        """For each argument that is loaded, the policy of each load in order; "" is the default."""
        loads = [access for access in self.record.accesses if access.kind == "load"]
        return {a.argument: tuple(b.eviction_policy for b in loads if b.argument == a.argument) for a in loads}

    @property
    def binary(self) -> Binary:
        """What `config` compiles to."""
        complete([self])
        if self.record.binary is not None:
            return self.record.binary
        if self.record.is_cpp:
            raise ToolkitError(f"{self.name} is C++, so it has no GPU binary. Inspect with target='h100' for one.")
        if self.record.failure:
            raise self._error or CompileFailed(self.record.failure)
        raise ToolkitError(f"{self.name} has no binary in its file, and code in a file is never run. Use tk.inspect.")

    ttir = property(lambda self: self.stage("ttir"), doc="Triton's IR.")
    ttgir = property(lambda self: self.stage("ttgir"), doc="Triton's IR with layouts: which thread holds what.")
    llir = property(lambda self: self.stage("llir"), doc="LLVM's IR.")
    ptx = property(lambda self: self.stage("ptx"), doc="NVIDIA's virtual assembly.")
    sass = property(lambda self: self.stage("sass"), doc="The GPU's own instructions; on AMD, the AMDGCN.")
    amdgcn = property(lambda self: self.stage("amdgcn"), doc="AMD's assembly.")
    registers = property(lambda self: self.binary.registers, doc="32-bit registers a thread.")
    spills = property(lambda self: self.binary.spills, doc="Registers stored to memory for want of room.")
    shared_bytes = property(lambda self: self.binary.shared_bytes, doc="Shared memory a block.")

    @property
    def occupancy(self) -> Occupancy:
        return self.binary.occupancy

    @property
    def findings(self) -> tuple[Finding, ...]:
        complete([self])
        return self.record.findings

    def stage(self, name: str) -> Code:
        """The text of "source", "ttir", "ttgir", "llir", "ptx", "sass" or "amdgcn"."""
        if name == "source":
            return self.source
        if name not in STAGES:
            raise ToolkitError(f"There is no stage {name!r:.40}. The stages are source, {', '.join(STAGES)}.")
        if name == "sass" and "amdgcn" in self.binary.stages:
            name = "amdgcn"
        if name == "sass":
            complete([self], sass=True)
        if name not in self.binary.stages:
            raise ToolkitError(f"{self.name} has no {name}, for {self.target}. It has {', '.join(self.binary.stages)}.")
        return Code(self.binary.stages[name], name)

    def listing(self, stage: str = "source", line: int | None = None) -> Listing:
        """A stage with each line linked to its Triton line, graph node and Python line; or only what `line` became."""
        text = self.stage(stage)
        rows = text.splitlines()
        own = range(1, len(rows) + 1) if stage == "source" else building.source_lines(self.record, text.language, text)
        linked = [
            LinkedLine(n, row, at, self.record.origin_of(at))
            for n, (row, at) in enumerate(zip(rows, own, strict=True), 1)
        ]
        kept = tuple(row for row in linked if line is None or row.source_line == line)
        return Listing(
            self.name, stage if stage == "source" else text.language, text.language, self.record.source, kept
        )

    @property
    def can_compile(self) -> bool:
        """Whether `compile` works: not for C++, nor for a kernel from a file."""
        return self._live and not self.record.is_cpp

    def compile(self, config: Mapping[str, Any] | None = None, **settings: Any) -> "Kernel":
        """This kernel with another launch config. What is not given stays as in `config`.

        >>> k.compile(XBLOCK=2048, num_warps=8).registers
        """
        if not self.can_compile:
            why = "is C++" if self.record.is_cpp else "comes from a file, and code in a file is never run"
            raise ToolkitError(f"{self.name} cannot be compiled for another config: it {why}.")
        given = {**(config or {}), **settings}
        known = _OPTIONS.union(self.record.config, *self.record.configs)
        for name, value in given.items():
            if name not in known:
                raise ToolkitError(f"{self.name} has no setting {name!r:.40}. It has {', '.join(sorted(known))}.")
            sized = name == "num_warps" or (name.endswith("BLOCK") and self.kind != "hand_written")
            if sized and not (type(value) is int and 0 < value <= 1 << 16 and value.bit_count() == 1):
                raise ToolkitError(f"{name} is {value!r:.40}, but must be a power of two up to 65536.")
        chosen = {**self.record.config, **given}
        arguments = tuple(replace(a, value=str(chosen[a.name])) if a.name in chosen else a for a in self.arguments)
        record = replace(self.record, config=chosen, config_basis="chosen", arguments=arguments)
        kernel = Kernel(replace(record, binary=None, failure=None, findings=()), self.target, live=True)
        kernel.binary  # noqa: B018  (a config that cannot compile raises here)
        return kernel

    def edit(
        self, source: str | os.PathLike[str], check: bool = True, tolerance: float | None = None
    ) -> "EditedKernel":
        """This kernel with the text of `.source` changed, or taken from a file. `.apply(fn)` runs a model with it.

        It must keep its parameters and compile. With `check` it must also give the original's outputs on made-up
        arguments, within a relative `tolerance`: on this GPU, or else in the emulator.

        >>> fast = k.edit(k.source.replace("libdevice.exp(", "tl.exp(")).apply(model)
        """
        if not self.can_compile or self.target is None or self.record.graph is None:
            raise ToolkitError(
                f"{self.name} cannot be edited. Take a Triton kernel of a compiled graph, from tk.inspect in this "
                "process, on a GPU or with target='h100'."
            )
        if tolerance is not None and not (isinstance(tolerance, (int, float)) and 0 <= tolerance < math.inf):
            raise ToolkitError(f"tolerance={tolerance!r:.40} is no relative difference. Pass a number such as 1e-3.")
        from toolkit.codegen import editing

        original, edit = self.original if isinstance(self, EditedKernel) else self, Edit.of(source)
        edited = EditedKernel(editing.edited_record(original.record, edit), original, edit)
        complete([edited])
        if edited._error:
            raise editing.at_users_line(edited._error, edit)
        if check:
            editing.compare(original.record, edited.record, self.target, tolerance)
        return edited

    def script(self, path: str | os.PathLike[str] | None = None) -> Code:
        """A program that needs only torch and Triton, and launches this kernel on made-up data. Written to `path`."""
        text = Code(script.standalone(self.record))
        if path is not None:
            try:
                Path(path).expanduser().write_text(text, encoding="utf-8")
            except OSError as error:
                raise FileError(f"Cannot write {path}: {error.strerror}. Name a file that you can write.") from None
        return text


class EditedKernel(Kernel):
    """What `kernel.edit` returns: a kernel like any other, which `tk.diff` shows beside its `original`."""

    def __init__(self, record: KernelRecord, original: Kernel, change: Edit) -> None:
        super().__init__(record, original.target, live=True)
        self.original, self.change = original, change

    def apply(self, fn: Any) -> Any:
        """`fn` compiled with this kernel in the original's place. It warns if a call does not launch that kernel.

        >>> tk.tune(edited.apply(model), x)
        """
        from toolkit.compiler import callables
        from toolkit.compiler.plan import KernelChoice, Plan
        from toolkit.kernels.generated import generated_kernel

        if not callable(fn):
            raise ToolkitError(
                f"Apply an edit to the function or module that was inspected, not a {type(fn).__name__}."
            )
        before, after = (generated_kernel(each.module, each.function) for each in (self.original, self))
        return callables.apply(fn, Plan(kernels={before.key: KernelChoice(self.config, self.change, after.key)}))


def complete(kernels: Sequence[Kernel], sass: bool = False) -> None:
    """Compile, all at once, those kernels of one compilation that have no binary yet, and work out their findings."""
    waiting = [k for k in kernels if k.can_compile and not (k.record.binary or k.record.failure)]
    if waiting and (target := waiting[0].target):
        for kernel, built in zip(waiting, building.build([k.record for k in waiting], target), strict=True):
            record = kernel.record
            if isinstance(built, ToolkitError):
                kernel._error, record = built, replace(record, failure=str(built))
            else:
                kernel._output, record = built.output, replace(record, binary=built.binary)
                if record.config_basis == "chosen":
                    by_hand = record.kind == "hand_written" and "_grid_0" in record.sizes  # its grid is the caller's
                    record = replace(record, grid=None if by_hand else built.grid)
            kernel.record = replace(record, findings=findings.of_kernel(record, target))
    unread = [k for k in kernels if sass and k._output and "sass" not in k.binary.stages]
    for kernel, text in zip(unread, building.disassemble([k._output for k in unread]) if unread else (), strict=True):
        binary = replace(kernel.binary, stages={**kernel.binary.stages, "sass": text})
        kernel.record = replace(kernel.record, binary=binary)
