"""Errors that get out of Dynamo and Inductor as they are. Others are wrapped in pages of debugging advice."""

from typing import Any

from torch._dynamo.exc import ShortenTraceback, Unsupported

from toolkit.errors import ToolkitError


class CompileError(ToolkitError, ShortenTraceback):
    """A toolkit error during compilation. Its second base makes Inductor and Dynamo pass it on unwrapped."""

    def __init__(self, message: str) -> None:
        ShortenTraceback.__init__(self, message, first_useful_frame=None)
        self._message = message

    def __str__(self) -> str:
        return self._message  # FX and Dynamo append a graph dump and debugging advice to `args`

    def remove_dynamo_frames(self) -> Any:
        return self.with_traceback(None)

    def __reduce__(self) -> Any:
        return ToolkitError, (self._message,)


class TraceError(ToolkitError, Unsupported):
    """A toolkit error while Dynamo traces. Dynamo breaks the graph, so that the eager op raises the error itself."""

    def __reduce__(self) -> Any:
        return ToolkitError, self.args


class LoweringError(Exception):
    """Inductor formats whatever a lowering raises, to wrap it in a dump of its arguments. That raises ours instead."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message, self.escaped = message, False

    def __str__(self) -> str:
        if self.escaped:
            return self.message
        self.escaped = True
        raise CompileError(self.message) from None
