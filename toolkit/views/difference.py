"""How `tk.diff` shows itself."""

from toolkit.records import display
from toolkit.records.difference import Change, Difference, KernelChange
from toolkit.views import code, markup, plain
from toolkit.views.compilation import short_name
from toolkit.views.plain import count

_HEADER = ("", "before", "after")
_MOST_KERNELS, _MOST_LINES = 10, 60


def _title(d: Difference) -> str:
    names = d.before if d.before == d.after else f"{d.before} against {d.after}"
    if not d.kernels and not d.unchanged:  # two profiles, or programs of library calls alone
        return f"{names}: {count(len(d.structure), 'figure')} changed"
    return f"{names}: " + (
        "the same code" if d.same else f"{count(len(d.kernels), 'kernel')} changed, {d.unchanged} not"
    )


def _rows(changes: tuple[Change, ...]) -> list[tuple[str, str, str]]:
    return [(change.what, change.before, change.after) for change in changes]


def _heading(kernel: KernelChange) -> str:
    before, after = short_name(kernel.before or ""), short_name(kernel.after or "")
    if not before or not after:
        return f"added {after}" if after else f"removed {before}"
    return before if before == after else f"{before} -> {after}"


def _rest(d: Difference) -> str:
    return f"{len(d.kernels) - _MOST_KERNELS} more in .kernels." * (len(d.kernels) > _MOST_KERNELS)


@display.text.register
def _text(d: Difference) -> str:
    overall = _rows(d.context + d.structure)
    parts = [_title(d), d.origin, plain.table(_HEADER, overall) if overall else ""]
    for kernel in d.kernels[:_MOST_KERNELS]:
        lines = kernel.source.splitlines()
        parts += [
            "\n" + _heading(kernel),
            *(f"  {c.what}: {c.before or '-'} -> {c.after or '-'}" for c in kernel.changes),
        ]
        parts += lines[:_MOST_LINES] + [f"({len(lines) - _MOST_LINES} more lines)"] * (len(lines) > _MOST_LINES)
    return "\n".join(filter(None, [*parts, _rest(d)]))


@display.html.register
def _html(d: Difference) -> str:
    parts = [markup.tag("p", d.origin)] if d.origin else []
    parts += [markup.table(_HEADER, _rows(d.context + d.structure))] if d.context or d.structure else []
    for at, kernel in enumerate(d.kernels[:_MOST_KERNELS]):
        gap = {"style": "margin-top:1.5em"} if at else {}  # or the name would sit on the diff of the kernel before
        parts.append(markup.tag("p", markup.tag("code", _heading(kernel)), **gap))
        parts += [markup.table(_HEADER, _rows(kernel.changes))] if kernel.changes else []
        parts += [code.block(kernel.source, "diff", 5 * _MOST_LINES)] if kernel.source else []
    return markup.panel(_title(d), *parts, markup.note(_rest(d)) if _rest(d) else None)
