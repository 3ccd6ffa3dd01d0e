"""Highlighted code, and listings whose lines are linked to their sources."""

from functools import cache
from itertools import groupby
from typing import Any

from markupsafe import Markup, escape

from toolkit.records import display
from toolkit.records.code import Code, LinkedLine, Listing
from toolkit.views import markup

MAX_LINES = 3000

# Mid tones, which stay legible on both a light and a dark page.
_COLOURS = {
    "Comment": "#808890",
    "Keyword.Type": "#1a9688",
    "Keyword": "#a960d6",
    "Literal.String": "#3f9a45",
    "Literal.Number": "#cc7214",
    "Name.Function": "#3b86dd",
    "Name.Decorator": "#3b86dd",
    "Name.Label": "#808890",
    "Generic.Inserted": "#2f9e44",
    "Generic.Deleted": "#e0524d",
    "Generic.Subheading": "#808890",
}


@cache
def _lexer(language: str) -> Any:
    """Pygments has no lexer for MLIR, SASS or AMDGCN, and its PTX lexer does not know newer instructions."""
    from pygments import lexer, lexers, token

    if language in ("python", "cpp", "diff", "llir"):
        return lexers.get_lexer_by_name({"llir": "llvm"}.get(language, language), stripnl=False)
    is_mlir = language in ("ttir", "ttgir")
    rules = [
        (r";.*" if language == "amdgcn" else r"//.*|/\*.*?\*/|\bloc\(.*\)$", token.Comment),
        (r'"[^"\n]*"', token.String),
        (r"[%#!$][\w.]+", token.Name),
        (r"\b[a-z_]+\.[\w.]+" if is_mlir else r"\b[A-Z](?![0-9])(?!R\d)[A-Z0-9]+[\w.]*", token.Keyword),
        (r"\b(?:tensor|bf16|[fi]\d+)\b" if is_mlir else r"\.[a-z]\w*", token.Keyword.Type),
        (r"(?<=[\t ])(?:[a-z]\w+(?=\.|;)|[a-z]+_\w+(?=\s))" if not is_mlir else r"\bmodule\b", token.Keyword),
        (r"-?\b\d\w*(?:\.\d\w*)?", token.Number),
        (r"\w+|\s|.", token.Text),
    ]
    return type(lexer.RegexLexer)("Assembly", (lexer.RegexLexer,), {"tokens": {"root": rules}})(stripnl=False)


def highlighted_lines(text: str, language: str) -> list[Markup]:
    """One piece of HTML for each line of `text`."""
    lines: list[list[Markup]] = [[]]
    for kind, piece in _lexer(language).get_tokens("\n".join(text.splitlines())):
        name = str(kind).removeprefix("Token.")
        colour = next((colour for prefix, colour in _COLOURS.items() if name.startswith(prefix)), None)
        for at, part in enumerate(piece.split("\n")):
            lines += [[]] * bool(at)
            if part:
                lines[-1] = [*lines[-1], markup.tag("span", part, style=f"color:{colour}") if colour else escape(part)]
    count = len(text.splitlines())
    return ([markup.join(line) for line in lines] + [Markup()] * count)[:count]


def block(text: str, language: str, most_lines: int = MAX_LINES) -> Markup:
    """A scrolling, highlighted block. A very long text is cut, and says so."""
    lines = text.splitlines()
    shown = markup.pre(Markup("\n").join(highlighted_lines("\n".join(lines[:most_lines]), language)))
    rest = len(lines) - most_lines
    return markup.join([shown, markup.note(f"{rest:,} more lines: print() shows all.") if rest > 0 else None])


@display.html.register
def _code_html(code: Code) -> str:
    return block(code, code.language)


def _source_note(line: LinkedLine) -> str:
    return f"{line.origin.node}, {line.origin.place or line.origin.op}" if line.origin else ""


def _runs(listing: Listing) -> list[tuple[str, list[LinkedLine]]]:
    """Consecutive lines of one source, under a heading that names it. Debug directives are left out."""
    if listing.stage == "source":
        return [(note, list(lines)) for note, lines in groupby(listing.lines, _source_note)]
    runs = []
    for at, group in groupby((line for line in listing.lines if line.source_line), lambda line: line.source_line):
        lines = list(group)
        heading = f"line {at}: {listing.triton(at)}"
        runs.append((f"{heading}  <- {note}" if (note := _source_note(lines[0])) else heading, lines))
    return runs


def _tidy(listing: Listing, line: LinkedLine) -> str:
    return line.text if listing.stage == "source" else " ".join(line.text.split())


@display.text.register
def _listing_text(listing: Listing) -> str:
    rows = []
    for heading, lines in _runs(listing):
        rows += [f"      # {heading}"] * bool(heading) + [f"{n.number:4}  {_tidy(listing, n)}" for n in lines]
    return "\n".join(rows) or "(no instructions)"


@display.html.register
def _listing_html(listing: Listing) -> str:
    runs = _runs(listing)
    texts = [f" {_tidy(listing, line)}" for _, lines in runs for line in lines][:MAX_LINES]
    coloured = highlighted_lines("\n".join(texts), listing.language)[::-1]
    rows = []
    for heading, lines in runs:
        if heading and coloured:
            rows.append(markup.tag("i", f"      # {heading}", style=f"color:{_COLOURS['Name.Function']}"))
        for line in lines[: len(coloured)]:
            rows.append(markup.tag("span", f"{line.number:4} ", style="opacity:0.5") + coloured.pop())
    rest = sum(len(lines) for _, lines in runs) - len(texts)
    body = markup.pre(Markup("\n").join(rows) or "(no instructions)")
    return markup.panel(
        f"{listing.kernel}: {listing.stage}", body, markup.note(f"{rest:,} more lines.") if rest else None
    )
