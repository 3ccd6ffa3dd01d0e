"""How records are shown: the slots that `toolkit.views` fills by record type, and tables."""

from dataclasses import fields
from functools import singledispatch
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame


@singledispatch
def text(record: Any) -> str:
    """A few lines for a terminal."""
    values = ", ".join(f"{f.name}={getattr(record, f.name)!r}" for f in fields(record) if f.repr)
    return f"{type(record).__name__}({values})"


@singledispatch
def html(record: Any) -> str | None:
    """Script-free HTML for a cell, the same on every run. None leaves the cell with the text."""
    return None


def frame(rows: Any, columns: list[str] | None = None) -> "DataFrame":
    """A pandas table. Importing pandas takes a second, so it waits until one is asked for."""
    from pandas import DataFrame

    return DataFrame(rows, columns=columns)
