"""One description of a result that gives both its text for a terminal and its HTML for a cell."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_type_hints

from toolkit.records import display
from toolkit.views import markup, plain


class Fragment(NamedTuple):
    """A piece of a result, in both forms. An empty form is left out."""

    text: str
    html: object


Layout = tuple[str, list[Fragment]]


def paragraph(text: str) -> Fragment:
    return Fragment(text, markup.tag("p", text))


def note(text: str) -> Fragment:
    return Fragment(text, markup.note(text) if text else None)


def verbatim(text: str) -> Fragment:
    return Fragment(text, markup.pre(text))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Fragment:
    return Fragment(plain.table(header, rows), markup.table(header, rows))


def register(view: Callable[[Any], Layout]) -> None:
    """Decorate a function that takes a record, annotated with its type, and returns a title and parts."""
    kind = next(iter(get_type_hints(view).values()))

    @display.text.register(kind)
    def text(record: Any) -> str:
        title, parts = view(record)
        return "\n".join(filter(None, [title, *(part.text for part in parts)]))

    @display.html.register(kind)
    def html(record: Any) -> str:
        title, parts = view(record)
        return markup.panel(title, *(part.html for part in parts))
