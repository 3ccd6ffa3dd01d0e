"""Code as a `str` that shows itself highlighted, and a kernel's stage with each line linked to what it came from."""

from dataclasses import dataclass
from typing import Any

from toolkit.records import display
from toolkit.records.base import Record
from toolkit.records.kernel import Origin


class Code(str):
    """`language` is "python", "cpp", "diff", or a stage such as "ptx".

    >>> k.ptx.grep("ld.global")
    """

    language: str

    def __new__(cls, text: str = "", language: str = "python") -> "Code":
        code = super().__new__(cls, text)
        code.language = language
        return code

    def grep(self, *words: str) -> "Code":
        """The lines that hold any of `words`, without their indentation."""
        return Code("\n".join(s.strip() for s in self.splitlines() if any(w in s for w in words)), self.language)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str | None:
        markup = display.html(self)
        return None if markup is None else str(markup)


@dataclass(frozen=True)
class LinkedLine:
    """Line `number` of a stage came from `source_line` of the Triton kernel, which came from `origin`."""

    number: int
    text: str
    source_line: int | None
    origin: Origin | None


@dataclass(frozen=True, repr=False)
class Listing(Record):
    """Lines of one stage. `source` is the Triton text that their `source_line` counts in, from 1."""

    kernel: str
    stage: str
    language: str
    source: str
    lines: tuple[LinkedLine, ...]

    def triton(self, line: int | None) -> str:
        """The text of a source line."""
        rows = self.source.splitlines()
        return rows[line - 1].strip() if line and line <= len(rows) else ""

    def table(self) -> "display.DataFrame":
        """A row a line: text, source_line, triton, node, op and python."""
        rows = [
            (line.number, line.text, line.source_line, self.triton(line.source_line))
            + ((o.node, o.op, str(o.place or "")) if (o := line.origin) else ("", "", ""))
            for line in self.lines
        ]
        columns = ["line", "text", "source_line", "triton", "node", "op", "python"]
        return display.frame(rows, columns=columns).astype({"source_line": "Int64"})
