"""Replacing attributes of torch, loudly: a target that has gone is an error, never a patch that does nothing."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from toolkit.errors import SeamError


class Patches(ExitStack):
    """Undone at the end of a `with` block. A child process that never leaves the block keeps them."""

    def set(self, owner: Any, **values: Any) -> None:
        """Replace attributes that exist."""
        for name, value in values.items():
            if not hasattr(owner, name):
                label = getattr(owner, "__name__", owner)
                raise SeamError(f"{label}.{name} is missing in this torch or Triton. Use a supported version.")
            if not isinstance(owner, type):
                self.callback(setattr, owner, name, getattr(owner, name))
            elif name in vars(owner):
                self.callback(setattr, owner, name, vars(owner)[name])
            else:
                self.callback(delattr, owner, name)
            setattr(owner, name, value)

    def around(self, owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
        """Decorate `hook(original, *args, **kwargs)` to have it called in place of a function or method."""

        def install(hook: Callable[..., Any]) -> None:
            original: Any = getattr(owner, name, None)

            @functools.wraps(original)
            def replacement(*args: Any, **kwargs: Any) -> Any:
                return hook(original, *args, **kwargs)

            static = isinstance(inspect.getattr_static(owner, name, None), (staticmethod, classmethod))
            self.set(owner, **{name: staticmethod(replacement) if static else replacement})

        return install
