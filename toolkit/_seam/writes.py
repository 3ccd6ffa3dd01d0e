"""Undoing every write to a tensor, whether an op, a compiled graph or a Triton kernel makes it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._inductor import output_code
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime import jit

from toolkit._seam.tensors import dense_tensors, leaves
from toolkit.patching import Patches


class _Undo(TorchDispatchMode):
    """Copies a tensor that existed before to the host, just before anything first writes to it."""

    supports_higher_order_operators = True

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.old = {t.untyped_storage()._cdata for t in tensors if not t.is_meta}
        self.copies: list[tuple[Any, Any]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def keep(self, values: Any) -> None:
        with _disable_current_modes():
            for storage in (tensor.untyped_storage() for tensor in dense_tensors(leaves(values))):
                if storage._cdata in self.old:
                    self.old.remove(storage._cdata)
                    self.copies.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for at, declared in enumerate(getattr(getattr(op, "_schema", None), "arguments", ())):
            # Batch norm updates its running statistics without saying so.
            if (declared.alias_info and declared.alias_info.is_write) or declared.name.startswith("running_"):
                self.keep(args[at] if at < len(args) else (kwargs or {}).get(declared.name))
        return op(*args, **(kwargs or {}))


@contextmanager
def tensors_restored(device: torch.device) -> Iterator[None]:
    """Afterwards every tensor that existed has its values, version and `.grad` back, and the generators their state."""
    tensors = list(dense_tensors(gc.get_objects()))
    gradients = [(t, t.grad) for t in tensors if t.is_leaf and t.requires_grad]
    undo = _Undo(tensors + [grad for _, grad in gradients if grad is not None and grad.layout == torch.strided])
    with Patches() as patches:

        @patches.around(output_code.CompiledFxGraph, "__call__")
        def call(original: Any, compiled: Any, inputs: Any) -> Any:
            undo.keep([inputs[at] for at in compiled.mutated_input_idxs])
            with _disable_current_modes():
                return original(compiled, inputs)

        @patches.around(jit.JITFunction, "run")
        @torch._dynamo.disable
        def launch(original: Any, *args: Any, **kwargs: Any) -> Any:
            undo.keep([getattr(value, "base", value) for value in (*args, *kwargs.values())])
            return original(*args, **kwargs)

        versioned = tuple(t for t in tensors if not t.is_inference())
        patches.enter_context(torch.autograd._unsafe_preserve_version_counter(versioned))
        patches.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        try:
            with undo:
                yield
        finally:
            for storage, copy in undo.copies:
                storage.resize_(copy.nbytes()) if storage.nbytes() != copy.nbytes() else None
                storage.copy_(copy)
            for tensor, grad in gradients:
                tensor.grad = grad
