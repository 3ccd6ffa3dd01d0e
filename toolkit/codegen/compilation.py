"""What `tk.inspect` returns."""

import os
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.codegen import findings
from toolkit.codegen.kernel import Kernel, complete
from toolkit.codegen.sameness import program_change
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.records import display
from toolkit.records.base import Result
from toolkit.records.code import Code
from toolkit.records.compilation import Choice, CompilationRecord, ExternCall, GraphRecord
from toolkit.records.kernel import Finding
from toolkit.views import compilation as views


class Graph(Result[GraphRecord]):
    """A forward or backward graph. Every field of its `record` is an attribute too: direction, passes, refusals."""

    def __init__(self, record: GraphRecord, kernels: list[Kernel]) -> None:
        super().__init__(record)
        self.kernels = kernels

    def __getattr__(self, name: str) -> Any:
        if name == "record" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.record, name)

    captured = property(lambda self: Code(self.record.captured), doc="The graph as Dynamo captured it.")
    fx = property(lambda self: Code(self.record.fx), doc="The graph that was lowered, with its subgraphs.")
    ir_before = property(lambda self: Code(self.record.ir_before), doc="Inductor's loops before fusion.")
    ir_after = property(lambda self: Code(self.record.ir_after), doc="Inductor's loops after fusion.")
    wrapper = property(lambda self: Code(self.record.wrapper), doc="The module that allocates and launches.")

    @property
    def ir(self) -> Code:
        """Inductor's loops before and after fusion, and the fusions that it refused."""
        refused = [f"# {', '.join(r.first)} with {', '.join(r.second)}: {r.reason}" for r in self.record.refusals]
        parts = ["# Before fusion", self.ir_before, "# After fusion", self.ir_after]
        return Code("\n\n".join([*parts, "\n".join(["# Refused", *refused])] if refused else parts))

    @property
    def ops(self) -> "display.DataFrame":
        """What became of each op: "lowered" or "extern" with `by` saying whose code, or "decomposed" `into` others."""
        nodes = self.record.nodes
        pieces: dict[str, dict[str, None]] = {}
        for node in nodes:
            if node.decomposed_from:
                pieces.setdefault(node.decomposed_from, {})[node.op] = None
        counts = Counter(node.decomposed_from for node in nodes)
        rows = [(op, "decomposed", "", ", ".join(into), counts[op]) for op, into in pieces.items()]
        rows += [(*key, "", count) for key, count in Counter((n.op, n.fate, n.by) for n in nodes).items()]
        return display.frame(rows, columns=["op", "fate", "by", "into", "nodes"])


class Compilation(Result[CompilationRecord]):
    """The graphs and kernels of one call. Showing it, or asking for findings, compiles its kernels on all cores.

    >>> c = tk.inspect(model, x, target="h100", backward=True)
    >>> c.table().sort_values("bytes_moved")
    """

    def __init__(
        self, record: CompilationRecord, live: bool = True, again: "Callable[[Any], Compilation] | None" = None
    ) -> None:
        super().__init__(record)
        self._live, self._again = live, again
        self.kernels = [Kernel(kernel, record.target, live) for kernel in record.kernels]
        self.graphs = [Graph(g, [k for k in self.kernels if k.graph == g.name]) for g in record.graphs]
        self.target, self.platform, self.graph_breaks = record.target, record.platform, record.graph_breaks

    def __repr__(self) -> str:
        return repr(self.completed())

    def _repr_html_(self) -> str | None:
        return self.completed()._repr_html_()

    @property
    def extern_calls(self) -> list[ExternCall]:
        """The calls to ATen and to other ops that Inductor did not generate, in order."""
        return [call for graph in self.record.graphs for call in graph.extern_calls]

    @property
    def choices(self) -> list[Choice]:
        """For each matmul, convolution and flex attention: the candidate backends and the choice."""
        return [choice for graph in self.record.graphs for choice in graph.choices]

    @property
    def guesses(self) -> list[str]:
        """Everything that a GPU would have decided by timing. Empty if a GPU did."""
        return views.guesses(self.record)

    @property
    def lacks(self) -> list[str]:
        """For what `tk.load` read from Inductor's own files: the stages and facts that those do not hold."""
        return list(self.record.lacks)

    @property
    def findings(self) -> list[Finding]:
        """Largest first, by estimated time, and without trifles. Each kernel's own `findings` has all of its own."""
        return list(self.completed().findings)

    def kernel(self, name: str) -> Kernel:
        """The kernel of this name, or else the only one whose name contains it."""
        found = [k for k in self.kernels if k.name == name] or [k for k in self.kernels if name in k.name]
        if len(found) != 1:
            names = ", ".join(f"{k.name} ({k.graph})" for k in (found or self.kernels)[:6])
            raise ToolkitError(f"{len(found)} kernels match {name!r:.60}. Index .kernels, or name one of: {names}.")
        return found[0]

    @property
    def can_retarget(self) -> bool:
        return self._again is not None

    def retarget(self, target: Any) -> "Compilation":
        """The same call inspected for another GPU. For this, a compilation keeps the function and its arguments.

        The function runs again, with its variables as they are now. It warns if that gives another program.

        >>> tk.diff(c, c.retarget("a100"))
        """
        if self._again is None:
            raise ToolkitError("A loaded compilation has no function to compile again. Inspect it with that target.")
        other = self._again(target)
        if change := program_change(self.record, other.record):
            warnings.warn(change, ToolkitWarning, stacklevel=2)
        return other

    def table(self) -> "display.DataFrame":
        """A row a kernel, in the order of `kernels`."""
        return display.frame([views.kernel_row(k) for k in self.completed().kernels], columns=list(views.COLUMNS))

    def completed(self, sass: bool = False) -> CompilationRecord:
        """The record with every binary and finding in it."""
        if self._live:
            complete(self.kernels, sass)
            record = replace(self.record, kernels=tuple(kernel.record for kernel in self.kernels))
            self.record = replace(record, findings=findings.of_compilation(record))
        return self.record

    def save(self, path: str | os.PathLike[str], sass: bool = True) -> Path:
        """Write every stage as JSON, for `tk.load`. With `sass=False`, the slow disassembly is left out."""
        return self.completed(sass).save(path)


def loaded(record: CompilationRecord) -> Compilation:
    """A compilation from a file: all there to read, but its code is never run, so nothing can be compiled anew."""
    return Compilation(record, live=False)
