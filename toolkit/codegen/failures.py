"""Turning what torch.compile raises, pages long and many layers deep, into a few lines."""

import pickle
import re
import traceback
from pathlib import Path

import torch

from toolkit.errors import ToolkitError
from toolkit.paths import storage_error

_LIBRARIES = (str(Path(torch.__file__).parent.parent), str(Path(traceback.__file__).parent))
_PACKAGE = str(Path(__file__).parent.parent)
_BOILERPLATE = re.compile(
    r"\n\s*(Set TORCH|from user code|While executing|Developer debug|Hint: |For more details|GraphModule)"
)


class CompileFailed(ToolkitError):
    """The function raised, or the compiler did. `.details` has the whole traceback."""

    details = ""


class ChildCrashed(CompileFailed):
    """A child process died or overran. `.details` has the end of what it wrote."""


def is_users(file: str) -> bool:
    """Whether a file is neither the toolkit's nor an installed library's."""
    return not file.startswith((*_LIBRARIES, _PACKAGE, "<frozen", "<eval_with_key", "<string>"))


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
    root = next((link for link in chain if not hasattr(link, "inner_exception")), chain[-1])
    lines = _BOILERPLATE.split(str(root))[0].strip().splitlines()
    kept = lines if len(lines) <= 6 else [*lines[:3], "...", *lines[-2:]]
    message = "\n".join(line[:300] for line in kept)
    # Dynamo wraps an op's own complaint in a description of its fake tensors.
    quoted = re.search(r"(?s)FakeTensor.*\bgot (\w+Error)\((['\"])(.*)\2\)", "\n".join(lines))
    kind, message = (quoted[1], quoted[3][:600]) if quoted else (type(root).__name__, message)
    if "meta tensor" in message:
        message += "\nMeta tensors have no values: pass CPU tensors."
    short = CompileFailed(f"{kind}: {message}{_users_line(chain)}\n(The error's .details has the rest.)")
    short.details = "".join(traceback.format_exception(error))[-50_000:]
    return short


def _inner(error: BaseException) -> BaseException | None:
    hidden = None if error.__suppress_context__ and isinstance(error, ToolkitError) else error.__context__
    return getattr(error, "inner_exception", None) or error.__cause__ or hidden


def _users_line(chain: list[BaseException]) -> str:
    for link in reversed(chain):
        frames = traceback.extract_tb(link.__traceback__) + list(getattr(link, "real_stack", None) or ())
        for frame in reversed(frames):
            if is_users(frame.filename) and frame.line:
                return f"\n  at {Path(frame.filename).name}, line {frame.lineno}: {frame.line.strip()}"
    return ""
