"""How an op and a substitution show themselves."""

import re

from toolkit.records import display
from toolkit.records.op import OpListing, SubstitutionReport
from toolkit.views import layout, markup


@layout.register
def _listing(listing: OpListing) -> layout.Layout:
    # The digest in the op's name differs between versions of Python and of the toolkit.
    schema = re.sub(r"_[0-9a-f]{10}\(", "(", listing.schema, count=1)
    heading = f"{'It cannot be traced' if listing.problem else 'Loop IR'} for {', '.join(listing.arguments)}:"
    return schema, [layout.note(heading), layout.verbatim(listing.problem or "\n".join(listing.loops))]


def _swaps(report: SubstitutionReport) -> list[layout.Fragment]:
    rows = [(swap.pattern, swap.replacement, swap.matches if report.has_run else None) for swap in report.swaps]
    notes = [swap.problem for swap in report.swaps] if report.has_run else ["Patterns are matched at the first call."]
    return [layout.table(("pattern", "replacement", "matches"), rows), *map(layout.note, filter(None, notes))]


@display.text.register
def _swaps_text(report: SubstitutionReport) -> str:
    return "\n".join(part.text for part in _swaps(report))


@display.html.register
def _swaps_html(report: SubstitutionReport) -> str:
    return markup.panel("Substitutions", *(part.html for part in _swaps(report)))
