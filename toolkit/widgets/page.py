"""The front end's files, and the one HTML page that holds them with all of a result."""

import base64
import gzip
import hashlib
import json
from importlib import resources

from markupsafe import Markup

from toolkit.widgets.explorable import Explorable, View, answers

# They share one scope, in this order, so that nothing has to be bundled.
_SCRIPTS = ("dom", "listing", "fusion", "compilation", "profile", "chart", "trials", "filter", "tuning", "shell")

_PAGE = Markup("""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; img-src data:">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
</head>
<body class="tkx-page">
<main></main>
<noscript>{summary}</noscript>
<div id="toolkit-data" hidden>{data}</div>
<script type="module">{script}</script>
</body>
</html>
""")  # noqa: E501


def asset(name: str) -> str:
    return (resources.files("toolkit.widgets") / "static" / name).read_text(encoding="utf-8")


def script(host: str) -> str:
    """`host` is "notebook" or "file": where the answers come from."""
    return "\n".join(asset(f"{name}.js") for name in (*_SCRIPTS, f"in_{host}"))


def html(subject: Explorable, view: View, sass: bool = True) -> str:
    """A page that loads nothing. Each answer is compressed alone, so that opening it unpacks only the first screen."""
    packed = {question: _pack(answers(subject, [question])[question]) for question in subject.everything(sass)}
    code = script("file")
    return _PAGE.format(
        digest=base64.b64encode(hashlib.sha256(code.encode()).digest()).decode(),
        title=subject.title(),
        style=Markup(asset("explorer.css")),
        summary=Markup(subject.summary_html()),
        data=json.dumps({"kind": subject.kind, "view": dict(view), "answers": packed}),
        script=Markup(code),
    )


def _pack(answer: object) -> str:
    text = json.dumps(answer, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
