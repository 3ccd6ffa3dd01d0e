"""What `tk.accuracy` returns."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from toolkit.errors import FileError, ToolkitError
from toolkit.records.accuracy import AccuracyRecord, Culprit
from toolkit.records.base import Result
from toolkit.views import accuracy as views


@dataclass(frozen=True)
class Script:
    """A reproducer. `data` is for the file beside it, if it needs one. With no `text`, `why_not` has the reason."""

    text: str = ""
    data: bytes = b""
    why_not: str = "torch alone does not show this culprit on a part of the graph"


class Accuracy(Result[AccuracyRecord]):
    """True if there is no `culprit`. `culprits` has all of them, and `gaps` what could not be checked.

    >>> a = tk.accuracy(model, ids, backward=True)
    >>> a.culprit.place, a.table().nlargest(3, "own_error")
    """

    def __init__(self, record: AccuracyRecord, script: Script | None = None, inspect: Callable[[], Any] | None = None):
        super().__init__(record)
        self._script, self._inspect = script, inspect
        self.culprits, self.gaps, self.ok = record.culprits, views.gaps(record), not record.culprits
        self.culprit: Culprit | None = next(iter(record.culprits), None)

    def __bool__(self) -> bool:
        return self.ok

    def table(self) -> Any:
        """A DataFrame with a row for each launch and library call, in order."""
        return views.frame(self.record)

    def plot(self) -> Any:
        """The error along the step, beside eager's. `table()` has the data."""
        return views.plot(self.record)

    @cached_property
    def compilation(self) -> Any:
        """What `tk.inspect` gives for the same call. It is compiled when it is first asked for."""
        if self._inspect is None:
            raise ToolkitError("A loaded report has no function to compile again. Call tk.inspect on the function.")
        return self._inspect()

    def kernel(self, row: int | None = None) -> Any:
        """The kernel of a row, as `tk.inspect` gives it: by default the culprit's, or that with the largest own error.

        >>> a.kernel().source, tk.explore(a, kernel=12)
        """
        rows = self.record.rows
        if row is None:
            worst = max(range(len(rows)), key=lambda n: (rows[n].is_kernel, rows[n].own_error or 0), default=0)
            row = worst if self.culprit is None or self.culprit.row is None else self.culprit.row
        if type(row) is not int or not 0 <= row < len(rows):
            raise ToolkitError(f"There is no row {row!r:.40}. Give one of the table's {len(rows)} row numbers.")
        for kernel in self.compilation.kernels:
            if (kernel.graph, kernel.name) == (rows[row].graph, rows[row].name):
                return kernel
        raise ToolkitError(f"Row {row} is {rows[row].name:.80}, which has no generated kernel. Pick a kernel's row.")

    def reproducer(self, path: str | os.PathLike[str]) -> Path:
        """Write a script that needs only torch, and exits with 1 while the fault is there.

        If it fails only on the step's own values, those go into a file beside it, whose name ends in .pt.
        """
        if self.culprit is None or self.culprit.stage == "input":
            raise ToolkitError("There is nothing to reproduce: the compiled step does what eager does.")
        if self._script is None:
            raise ToolkitError("A loaded report has no inputs to make a reproducer from. Call tk.accuracy again.")
        if not self._script.text:
            raise ToolkitError(f"There is no reproducer: {self._script.why_not}. Start from .culprit and .kernel().")
        if not isinstance(path, (str, os.PathLike)) or Path(path).suffix != ".py":
            raise FileError(f"A reproducer is a script, not {path!r:.60}. End the name in .py.")
        file = Path(path).expanduser()
        try:
            if self._script.data:
                with file.with_suffix(".pt").open("wb" if file.exists() else "xb") as data:  # it may be a checkpoint
                    data.write(self._script.data)
            file.write_text(self._script.text, encoding="utf-8")
        except OSError as error:
            raise FileError(f"Cannot write {error.filename}: {error.strerror}. Choose another name.") from None
        return Path(path)
