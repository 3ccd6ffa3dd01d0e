"""`tk.accuracy`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from toolkit import machine
from toolkit.compiler.call import Call
from toolkit.diagnosis.report import Accuracy
from toolkit.errors import ToolkitError
from toolkit.records.target import Target


def accuracy(
    fn: Callable[..., Any],
    /,
    *args: Any,
    target: str | Target | Mapping[str, Any] | None = None,
    backward: bool = False,
    dynamic: bool | None = False,
    options: Mapping[str, Any] | None = None,
    max_elements: float | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **more: Any,
) -> Accuracy:
    """Find the kernel or pass that makes a compiled call of `fn` differ from eager, or show that there is none.

    Tensors on a GPU run there. With a `target`, and for CPU tensors, the GPU's kernels run in the emulator, which
    refuses a step of more than `max_elements`. `target="cpu"` checks Inductor's C++. `options` are Inductor's.
    `kwargs` and other keywords go to `fn`. Tensors and caches are left as they were.

    >>> a = tk.accuracy(model, ids, backward=True, target="h100")
    >>> a.ok or a.reproducer("bug.py")
    """
    machine.require("tk.accuracy", "torch", "triton", "compiler")
    from toolkit.codegen import inspect
    from toolkit.compiler.callables import split
    from toolkit.diagnosis.parking import reusing_memory
    from toolkit.diagnosis.session import Session

    if not callable(fn):
        raise ToolkitError(f"tk.accuracy needs a function or a module, then its arguments, not a {type(fn).__name__}.")
    if not isinstance(backward, bool) or not isinstance(dynamic, (bool, type(None))):
        raise ToolkitError("backward is True or False, and dynamic is True, False or None.")
    if not (max_elements is None or (isinstance(max_elements, (int, float)) and max_elements > 0)):
        raise ToolkitError(f"max_elements is {max_elements!r:.40}. Give a positive number, such as 1e10.")
    call = Call.of(fn, args, kwargs, more, backward)
    replace(call, fn=split(fn)[0]).check_arguments("tk.accuracy")
    session = Session(call.detached(), target, options, dynamic, max_elements)
    settings = {"target": session.target, "backward": backward, "dynamic": dynamic, "options": options}
    with reusing_memory():
        return Accuracy(*session.run(), partial(inspect, fn, *args, kwargs=call.kwargs, **settings))
