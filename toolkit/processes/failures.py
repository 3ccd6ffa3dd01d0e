"""Turning what torch.compile raises, pages long and many layers deep, into a few lines."""

import pickle
import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit._seam.exceptions import traced_frames, wrapped_by
from toolkit.errors import ToolkitError
from toolkit.paths import storage_error
from toolkit.user_code import TOOLKIT, TORCH, frames_of, is_users, place_of

_INDUCTOR, _AUTOGRAD = f"{TORCH}_inductor", f"{TORCH}_functorch"
_BOILERPLATE = re.compile(
    r"\n\s*(Set TORCH|from user code|While executing|Developer debug|Hint: |For more details|GraphModule)"
)
_MORE = "(The error's .details has the rest.)"
_MORE_WITH_GRAPHS = "(The error's .details has the rest, and .graphs has the graphs up to this point.)"


class CompileFailed(ToolkitError):
    """The function raised, or the compiler did. `.details` has the whole traceback.

    From `tk.inspect`, `.graphs` has the graphs up to that point. One that failed is the last, as far as it got.
    """

    details = ""
    graphs: Sequence[Any] = ()

    def keep(self, graphs: Sequence[Any]) -> None:
        self.graphs = graphs
        if graphs:
            self.args = (str(self).replace(_MORE, _MORE_WITH_GRAPHS),)


class ChildCrashed(CompileFailed):
    """A child process died or overran. `.details` has the end of what it wrote."""

    def __init__(self, message: str, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


def shorten(error: BaseException) -> ToolkitError:
    """The toolkit's own error if one is at the root of `error`, else a summary. The result can be pickled."""
    chain = [error]
    while len(chain) < 20 and (inner := _inner(chain[-1])) is not None:
        chain.append(inner)
    if own := next((link for link in chain if isinstance(link, ToolkitError)), None):
        try:
            return pickle.loads(pickle.dumps(own))
        except Exception:
            return ToolkitError(str(own))
    if storage := storage_error("\n".join(map(str, chain))):
        return storage
    root = next((link for link in chain if not wrapped_by(link)), chain[-1])
    lines = _BOILERPLATE.split(str(root))[0].strip().splitlines()
    kept = lines if len(lines) <= 6 else [*lines[:3], "...", *lines[-2:]]
    message = "\n".join(line[:300] for line in kept)
    # Dynamo wraps an op's own complaint in a description of its fake tensors.
    quoted = re.search(r"(?s)FakeTensor.*\bgot (\w+Error)\((['\"])(.*)\2\)", "\n".join(lines))
    kind, message = (quoted[1], quoted[3][:600]) if quoted else (type(root).__name__, message)
    if "meta tensor" in message:
        message += "\nMeta tensors have no values: pass CPU tensors."
    if "two devices" in message and "cpu" in message:
        message += '\nWith a target, the arguments count as GPU tensors, and "cpu" is the host. Use x.device.'
    summary = f"{kind}: {message}"
    short = CompileFailed(f"{_blame_inductor(chain, summary) or summary + _users_line(chain)}\n{_MORE}")
    short.details = "".join(traceback.format_exception(error))[-50_000:]
    return short


def _inner(error: BaseException) -> BaseException | None:
    hidden = None if error.__suppress_context__ and isinstance(error, ToolkitError) else error.__context__
    return wrapped_by(error) or error.__cause__ or hidden


def _blame_inductor(chain: list[BaseException], summary: str) -> str | None:
    """The message for an error that Inductor's own code raised while it compiled. None for any other error."""
    wrapped = [link for link in chain if not wrapped_by(link)]
    if not wrapped or not wrapped_by(chain[0]) or isinstance(wrapped[0], OSError):
        return None
    cause = wrapped[0]
    files = [frame.filename for frame in traceback.extract_tb(cause.__traceback__)]
    inside = [i for i, file in enumerate(files) if file.startswith(_INDUCTOR)]
    if not inside:
        return None
    # Inductor calls the user's lowerings and passes, and AOTAutograd. What they raise is not its fault.
    if any(is_users(file) for file in files[inside[0] :]) or files[-1].startswith(TOOLKIT):
        return None
    if any(file.startswith(_AUTOGRAD) for file in files[inside[-1] :]):
        return None
    from toolkit._seam.inductor.watching import blame, names

    lines = [f"Inductor itself failed, with {summary}"]
    if node := next(filter(frames_of, blame.nodes_at(cause)), None):
        lines.append(f"  at the node {node.name} ({names.op_name(node.target)})")
        calls = frames_of(node)
        places = place_of(calls), place_of(call for call in calls if is_users(call[0]))
        lines += [f"  from {place}" for place in dict.fromkeys(places) if place]
    elif users_line := _users_line(chain):
        lines.append(users_line.lstrip("\n"))
    lines.append("Other sizes, other options or another version of torch may avoid it.")
    return "\n".join(lines)


def _users_line(chain: list[BaseException]) -> str:
    for link in reversed(chain):
        frames = traceback.extract_tb(link.__traceback__) + traced_frames(link)
        for frame in reversed(frames):
            if is_users(frame.filename) and frame.line:
                return f"\n  at {Path(frame.filename).name}, line {frame.lineno}: {frame.line.strip()}"
    return ""
