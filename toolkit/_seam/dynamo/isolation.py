"""Compiling in the user's own process, and leaving Dynamo as it was."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import convert_frame, eval_frame, guards, pgo

from toolkit.patching import Patches

_own_callback = eval_frame._callback_from_stance


class _DistinctBackend:
    """The same backend under an identity of its own, so that Dynamo shares no compiled code with the user's calls."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.compiler_name = getattr(backend, "compiler_name", "inductor")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.backend(*args, **kwargs)


@contextmanager
def as_compiled_before() -> Iterator[None]:
    """Inside `compile_apart`, calls in this block find what was compiled outside it."""
    with Patches() as patches:
        patches.set(eval_frame, _callback_from_stance=_own_callback)
        yield


def compile_apart(patches: Patches) -> None:
    """Until `patches` ends, everything compiles afresh. Afterwards Dynamo has only the entries that it had."""
    callbacks: dict[Any, Any] = {}
    before: dict[Any, set[int]] = {}

    @patches.around(eval_frame, "_callback_from_stance")
    def make_distinct(original: Any, callback: Any) -> Any:
        if not isinstance(callback, convert_frame.CatchErrorsWrapper) or callback in callbacks.values():
            return callback
        backend = eval_frame.innermost_backend(callback)
        is_inductor = isinstance(getattr(backend, "backend", backend), torch._TorchCompileInductorWrapper)
        name = getattr(backend, "compiler_name", getattr(backend, "__name__", ""))
        if not is_inductor and name in ("eager", "aot_eager", ""):
            return callback  # torch traces cond and flex attention through backends of its own
        if id(backend) not in callbacks:
            callbacks[id(backend)] = eval_frame._create_wrapped_callback(_DistinctBackend(backend))
            patches.callback(lambda: backend)  # alive, so that its id stays its own
        return callbacks[id(backend)]

    @patches.around(convert_frame, "_compile")
    def remember(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        if code not in before:
            before[code] = {id(entry.guard_manager) for entry in _debug_get_cache_entry_list(code)}
        return original(code, *args, **kwargs)

    def forget() -> None:
        for code, kept in before.items():
            if not kept:
                reset_code(code)
                continue
            for manager in [entry.guard_manager for entry in _debug_get_cache_entry_list(code)]:
                if id(manager) not in kept:
                    _retire(manager)

    patches.callback(forget)
    patches.set(pgo, _CODE_STATE=None, _INIT_CODE_STATE=None)  # shapes seen here must not make later calls dynamic
    limit = torch._dynamo.config.recompile_limit
    patches.enter_context(torch._dynamo.config.patch(recompile_limit=2 * limit, suppress_errors=False))


def _retire(manager: Any) -> None:
    """Dynamo cannot remove one entry. This one can no longer match, nor count toward the limit on recompiles."""
    dead = guards.DeletedGuardManagerWrapper("it was compiled for tk.inspect")
    dead.id_matched_objs = {"no such variable": weakref.ref(_DistinctBackend)}
    if hasattr(guards, "_invalidate_cache_entry"):
        guards._invalidate_cache_entry(manager, dead)
    elif manager.cache_entry is not None:  # None once Dynamo itself has invalidated it
        manager.extra_state.invalidate(manager.cache_entry, dead)


def start_afresh() -> None:
    """In a child: forget what was compiled before, and the shapes that were seen."""
    torch._dynamo.reset_code_caches()
    torch._dynamo.config.suppress_errors = False
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device="cuda")` can be redirected
