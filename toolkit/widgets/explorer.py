"""The widget: it carries the front end's questions to a subject, and the answers back."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from markupsafe import Markup

from toolkit.errors import FileError, ToolkitError
from toolkit.views import markup
from toolkit.widgets import page
from toolkit.widgets.explorable import Explorable, View, answers


class Explorer(anywidget.AnyWidget):
    """What `tk.explore` returns. `result` and `kernel` follow what is picked and recompiled on the page.

    >>> e = tk.explore(c)
    >>> e.kernel.registers, e.save("softmax.html")
    """

    _esm = page.script("notebook")
    _css = page.asset("explorer.css")
    _id = traitlets.Unicode().tag(sync=True)
    _kind = traitlets.Unicode().tag(sync=True)
    _view = traitlets.Dict().tag(sync=True)
    # The first screen travels with the widget, so it shows while later cells keep Python busy. JSON, as text.
    _opening = traitlets.Unicode().tag(sync=True)

    def __init__(self, subject: Explorable, view: View) -> None:
        self._subject, self._revision = subject, 0
        name, opening = uuid.uuid4().hex, self._first_screen(view)
        super().__init__(model_id=name, _id=name, _kind=subject.kind, _view=dict(view), _opening=opening)
        self.on_msg(self._serve)

    @property
    def result(self) -> Any:
        """The compilation, for the GPU that is picked now, or the tuning."""
        return self._subject.result

    @property
    def kernel(self) -> Any:
        """The kernel on show, with the launch config that is picked now."""
        return self._subject.kernel_at(self._view["kernel"])

    def html(self, sass: bool = True) -> str:
        """The explorer as one page that needs no Python and no network. `sass=False` saves the disassembly's time."""
        return page.html(self._subject, self._view, sass)

    def save(self, path: str | os.PathLike[str], sass: bool = True) -> Path:
        """Write `html()` to a file, to send to a colleague."""
        if not isinstance(path, (str, os.PathLike)) or Path(path).suffix.lower() not in (".html", ".htm"):
            raise FileError(f"An explorer is saved as a page, not as {path!r:.60}. End the name in .html.")
        content = self.html(sass).encode(errors="replace")
        try:
            Path(path).expanduser().write_bytes(content)
        except OSError as error:
            raise FileError(f"Cannot write {path}: {error.strerror}. Name a file that you can write.") from None
        return Path(path)

    def __repr__(self) -> str:
        return f"<Explorer of {self._subject.title()}>"

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        summary = self._subject.summary_html()
        if "JPY_SESSION_NAME" not in os.environ:  # a front end that may keep each output in a frame of its own
            data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
            return {**data, "text/html": summary}, metadata
        # JupyterLab saves a widget's output without its state, and reopens it as "model not found". So the output is
        # the summary alone, and the widget's script puts the explorer in its place for as long as the kernel lives.
        note = markup.note("This is the summary of an explorer. Run its cell for the live one.")
        html = markup.tag("div", Markup(summary), note, class_=f"tkx-summary tkx-{self._id}")
        return {"text/plain": repr(self), "text/html": str(html)}, {}

    def _first_screen(self, view: View) -> str:
        self._revision += 1  # so that every change reaches the page, even one that leaves the first screen as it was
        found = answers(self._subject, self._subject.opening(view))
        return json.dumps({"revision": self._revision, "answers": found}, allow_nan=False)

    def _serve(self, widget: Any, request: dict[str, Any], buffers: list[Any]) -> None:
        """Every request gets a reply, since the page shows that it is busy until one comes."""
        try:
            reply = self._reply(request)
        except ToolkitError as error:
            reply = {"error": str(error)}
        except (Exception, KeyboardInterrupt) as error:
            reply = {"error": f"{type(error).__name__}: {error}".rstrip(": ")}
        self.send({"id": request.get("id")}, [json.dumps(reply).encode()])

    def _reply(self, request: dict[str, Any]) -> Any:
        if "question" in request:
            return self._subject.answer(request["question"])
        if request["action"] == "export":
            return page.html(self._subject, request["view"])
        view = self._subject.act(request["action"], request["view"], request.get("value"))
        with self.hold_sync():
            self._view = dict(view)
            self._opening = self._first_screen(view)
        return {}
