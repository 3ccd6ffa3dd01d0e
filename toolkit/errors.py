"""The toolkit's own errors and warnings. Each message says what is wrong, why, and what to do."""

NOTHING_COMPILED = (
    "Nothing reached Inductor: the function computes no tensor, is compiled with another backend, "
    "or torch.compile is disabled. Pass a function that works on its tensor arguments."
)


class ToolkitError(Exception):
    """The base of the toolkit's own errors."""


class MissingPrerequisite(ToolkitError):
    """The call needs something that this machine lacks: a GPU, Triton, a compiler or an extra."""


class SeamError(ToolkitError):
    """A hook that the toolkit needs in torch or Triton is missing, or never fired."""


class FileError(ToolkitError):
    """A file cannot be written, or cannot be read as what it should be."""


class ToolkitWarning(UserWarning):
    """The call went on, but did less than it was asked to."""


def fp64_cause(arguments: list[str]) -> str:
    """Why a hand-written kernel that works when it is launched directly fails under torch.compile."""
    return (
        f"Under torch.compile a Python float reaches a hand-written kernel as fp64 ({', '.join(arguments)}), where a "
        f"direct launch passes fp32. Convert it in the kernel: {arguments[0]} = tl.cast({arguments[0]}, tl.float32)."
    )
