"""Pieces of text for a terminal."""

from collections.abc import Iterable, Mapping, Sequence


def cell(value: object) -> str:
    """One value of a table. Strings pass through unchanged, so Markup stays Markup."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        magnitude = abs(value)
        return (
            f"{value:.1f}" if magnitude >= 10 else f"{value:.2f}" if magnitude >= 0.1 or not value else f"{value:.2g}"
        )
    return str(value)


def is_numeric(column: Iterable[object]) -> bool:
    """Whether a column holds numbers alone, and so aligns right."""
    return all(value is None or (isinstance(value, (int, float)) and not isinstance(value, bool)) for value in column)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns under a header."""
    columns = []
    for name, *values in zip(header, *rows, strict=True):
        cells = [name, *map(cell, values)]
        pad, width = str.rjust if is_numeric(values) else str.ljust, max(map(len, cells))
        columns.append([pad(text, width) for text in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def count(number: int, noun: str) -> str:
    """'1 kernel', '2 kernels'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def module_name(path: str) -> str:
    """A module's path, in running text. One that starts with an index would read as a number: 'module 1.0'."""
    return f"module {path}" if path[:1].isdigit() else path


def size(number: int) -> str:
    """Bytes, as '512 B', '66 kB' or '268 MB'."""
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if number >= scale:
            return f"{number / scale:.{1 if number < 10 * scale or unit == 'GB' else 0}f} {unit}"
    return f"{number} B"


def filled_columns(rows: Sequence[Mapping[str, object]]) -> tuple[list[str], list[list[object]]]:
    """A header and rows for `table`, without the columns that are empty in every row."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    header = [name for name in header if any(row.get(name) not in (None, "") for row in rows)]
    return header, [[row.get(name) for name in header] for row in rows]
