"""How a graph, its passes and its choices show themselves."""

from toolkit.records import display
from toolkit.records.compilation import Choice, ExternCall, GraphPass, GraphRecord
from toolkit.views import code, markup, plain
from toolkit.views.plain import count

_PREVIEW_LINES, _MOST_ROWS = 150, 20
_PASSES = ("stage", "pass", "nodes before", "after", "patterns")


def _summary(graph: GraphRecord) -> str:
    parts = count(len(graph.nodes), "op"), count(len(graph.extern_calls), "extern call")
    return f"{graph.name}: {', '.join(parts)}, {count(len(graph.refusals), 'refused fusion')}"


def _passes(graph: GraphRecord) -> list[tuple[object, ...]]:
    def lines(text: str) -> int:
        return text.partition("\n):")[2].count("\n") - 1

    return [(p.stage, p.name, lines(p.before), lines(p.after), ", ".join(p.patterns)) for p in graph.passes]


@display.text.register
def _graph_text(graph: GraphRecord) -> str:
    return "\n".join([_summary(graph), *([plain.table(_PASSES, _passes(graph))] if graph.passes else [])])


@display.html.register
def _graph_html(graph: GraphRecord) -> str:
    refusals = [(", ".join(r.first), ", ".join(r.second), r.reason) for r in graph.refusals[:_MOST_ROWS]]
    return markup.panel(
        _summary(graph),
        markup.table(_PASSES, _passes(graph)) if graph.passes else None,
        markup.details("the lowered graph (.fx)", code.block(graph.fx, "python", _PREVIEW_LINES)),
        markup.details("loops after fusion (.ir)", code.block(graph.ir_after, "python", _PREVIEW_LINES)),
        markup.details("refused fusions (.refusals)", markup.table(("first", "second", "reason"), refusals))
        if refusals
        else None,
    )


@display.text.register
def _pass_title(found: GraphPass) -> str:
    patterns = f" ({', '.join(found.patterns)})" * bool(found.patterns)
    return f"{found.stage} pass {found.name}{patterns} took {found.seconds:.4f} s"


@display.html.register
def _pass_html(found: GraphPass) -> str:
    return markup.panel(_pass_title(found), code.block(found.diff, "diff"))


@display.text.register
def _call_text(call: ExternCall) -> str:
    place = f" at {call.origin.place}" if call.origin and call.origin.place else ""
    return f"{call.name} ({call.kind}){place}"


@display.text.register
def _choice_title(choice: Choice) -> str:
    among = count(len(choice.candidates), "candidate")
    return f"{choice.op}: {choice.chosen.backend} ({choice.chosen.name}) of {among}; {choice.reason}"


@display.html.register
def _choice_html(choice: Choice) -> str:
    timed = any(c.time_us is not None for c in choice.candidates)
    header = ["candidate", "backend", "settings", *["measured us"] * timed]
    rows = [[c.name, c.backend, c.description, *[c.time_us] * timed] for c in choice.candidates]
    return markup.panel(_choice_title(choice), markup.details("candidates", markup.table(header, rows)))
