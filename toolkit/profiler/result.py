"""What `tk.profile` returns."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.codegen.compilation import Compilation
from toolkit.errors import ToolkitError
from toolkit.records import display, files
from toolkit.records.base import Result
from toolkit.records.profile import ProfileRecord
from toolkit.views import profile_plots, profile_rows


class Profile(Result[ProfileRecord]):
    """One step's time and memory. Unless it is `measured`, every figure is an estimate.

    `calls` has each launch and library call in order, and `compilation` the graphs and kernels behind them.
    """

    def __init__(self, record: ProfileRecord, live: bool = True) -> None:
        super().__init__(record)
        self.measured = record.basis != "estimated"
        self.step_ms, self.gpu_ms, self.peak_gb = record.step_us / 1e3, record.gpu_us / 1e3, record.peak_bytes / 1e9
        self.findings, self.guesses, self.calls = list(record.findings), list(record.guesses), record.calls
        self.compilation = Compilation(record.compilation, live)

    def table(self, by: str = "kernel") -> "display.DataFrame":
        """A row a "kernel", "module", "line", "kind" or "phase", and a row for each cause of waits; most lost first.

        The column `basis` says whether its times are measured, recorded or estimated.
        """
        rows = [[*row.cells(), self.record.basis] for row in profile_rows.time_rows(self.record, by)]
        return display.frame(rows, [*profile_rows.TIME_COLUMNS, "basis"])

    def memory(self) -> "display.DataFrame":
        """A row for each tensor that is alive at the peak, largest first."""
        rows = [[*row, self.record.basis] for row in profile_rows.memory_rows(self.record)]
        return display.frame(rows, [*profile_rows.MEMORY_COLUMNS, "basis"])

    def plot(self, what: str = "time", by: str = "module") -> Any:
        """A matplotlib figure of "time" (`by` is as in `table`), "memory" or the "roofline"."""
        if what not in ("time", "memory", "roofline"):
            raise ToolkitError(f"There is no plot {what!r:.40}. Name one of time, memory, roofline.")
        return profile_plots.time(self.record, by) if what == "time" else getattr(profile_plots, what)(self.record)

    def export_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write the step's timeline as JSON that ui.perfetto.dev and chrome://tracing open."""
        return files.write_text(path, json.dumps({"traceEvents": profile_plots.trace_events(self.record)}))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the profile as JSON, for `tk.load`. It keeps graphs and Triton source, but no passes or binaries."""
        compilation = self.record.compilation
        graphs = tuple(replace(graph, passes=(), refusals=(), ir_before="") for graph in compilation.graphs)
        return replace(self.record, compilation=replace(compilation, graphs=graphs)).save(path)


def loaded(record: ProfileRecord) -> Profile:
    return Profile(record, live=False)
