"""Programmatic dependent launch, under which a kernel starts early, and waits for the one before it to end."""

from collections.abc import Iterator
from contextlib import contextmanager

from toolkit.autotune.rewrites.kernel import Kernel
from toolkit.autotune.rewrites.syntax import statements, text

_WAIT, _RELEASE = "tl.extra.cuda.gdc_wait()", "tl.extra.cuda.gdc_launch_dependents()"


@contextmanager
def set_aside(kernel: Kernel) -> Iterator[None]:
    """In this block the kernel has neither call, so a rewrite may move any load or store.

    Afterwards it waits ahead of everything else, and lets the next kernel start once its last load is issued.
    """
    found = [statement for statement in kernel.walk() if text(statement) in (_WAIT, _RELEASE)]
    for statement in found:
        kernel.splice(statement, [])
    yield
    if found:
        loads = [place for place, statement in enumerate(kernel.body) if "tl.load(" in text(statement)]
        after = max(loads, default=-1) + 1
        kernel.body[after:after] = statements(_RELEASE)
        kernel.body[:0] = statements(_WAIT)
