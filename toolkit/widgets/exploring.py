"""`tk.explore`."""

import os
from typing import TYPE_CHECKING, Any

from toolkit import machine
from toolkit.errors import ToolkitError
from toolkit.loading import load
from toolkit.records.accuracy import AccuracyRecord
from toolkit.records.compilation import CompilationRecord
from toolkit.records.kernel import STAGES
from toolkit.records.profile import ProfileRecord
from toolkit.records.tuning import SweepRecord, TuningRecord
from toolkit.views.stages import GRAPH_STAGES
from toolkit.widgets.explorable import Explorable

if TYPE_CHECKING:
    from toolkit.widgets.explorer import Explorer

_STAGES = (*GRAPH_STAGES, "source", *STAGES)


def explore(result: Any, kernel: int | str | None = None, stages: tuple[str, str] | None = None) -> "Explorer":
    """A live explorer of a profile, a compilation, a tuning or a sweep, or of the file that one was saved in.

    It opens on `kernel`, a place or a name, and for a compilation on the two `stages`. A report of `tk.accuracy`
    opens its compilation, and `kernel` is then a row of its table, by default the culprit's.

    >>> tk.explore(tk.inspect(fn, x, target="h100"), stages=("source", "sass"))
    >>> tk.explore("rms.json").save("rms.html")
    """
    machine.require("tk.explore", "widgets")
    from toolkit.widgets.explorer import Explorer

    if stages is not None and not (isinstance(stages, (tuple, list)) and [s in _STAGES for s in stages] == [True] * 2):
        raise ToolkitError(f"stages is {stages!r:.60}, but must be two of {', '.join(_STAGES)}.")
    result = load(result) if isinstance(result, (str, os.PathLike)) else result
    notices = []
    if isinstance(getattr(result, "record", None), AccuracyRecord):
        notices = [
            f"The report's culprit: {result.culprit.message}" if result.culprit else "",
            f"{result.record.function} was compiled again to show its code, and read its variables anew. "
            "If one has changed since the report, this is another program.",
        ]
        if not isinstance(kernel, str):
            kernel = result.compilation.kernels.index(result.kernel(kernel))
        result = result.compilation
    subject = _subject(result, [*filter(None, notices)])
    if stages and subject.kind == "tuning":
        raise ToolkitError("Only a compilation has stages. Leave stages= out for a tuning.")
    sides = dict(zip(("left", "right"), stages, strict=True)) if stages else {}
    return Explorer(subject, {"kernel": subject.place_of(kernel), **sides})


def _subject(result: Any, notices: list[str]) -> Explorable:
    record = getattr(result, "record", None)
    if isinstance(record, CompilationRecord):
        from toolkit.widgets.compilations import ExplorableCompilation

        return ExplorableCompilation(result, notices)
    if isinstance(record, ProfileRecord):
        from toolkit.widgets.profiles import ExplorableProfile

        return ExplorableProfile(result)
    if isinstance(record, (TuningRecord, SweepRecord)):
        from toolkit.widgets.tunings import ExplorableTuning

        return ExplorableTuning(result, result.tunings if isinstance(record, SweepRecord) else {"": result})
    raise ToolkitError(
        f"explore takes what tk.profile, tk.inspect, tk.accuracy or tk.tune returns, or the path of a file, "
        f"not a {type(result).__name__}. To open on one kernel: tk.explore(c, kernel=name)."
    )
