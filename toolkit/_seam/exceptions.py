"""What the errors of torch.compile carry beside their message and traceback."""

from traceback import FrameSummary


def wrapped_by(error: BaseException) -> BaseException | None:
    """The error inside one of those that Dynamo and Inductor put around a backend's. None for any other."""
    return getattr(error, "inner_exception", None)


def traced_frames(error: BaseException) -> list[FrameSummary]:
    """The user's frames that Dynamo was tracing when it raised. They never ran, so no traceback has them."""
    return list(getattr(error, "real_stack", None) or ())
