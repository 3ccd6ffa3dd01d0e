"""Undoing every write to a tensor, whether an op, a compiled graph or a Triton kernel makes it."""

import gc
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor
from torch._inductor import output_code
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime import jit

from toolkit._seam.tensors import dense_tensors, leaves
from toolkit.patching import Patches


class UndoWrites(TorchDispatchMode):
    """Copies a tensor that existed before to the host, just before anything first writes to it."""

    supports_higher_order_operators = True

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.tensors, self.is_paused = tensors, False
        self.graphs_seen: set[int] = set()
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

    @contextmanager
    def paused(self) -> Iterator[list[Tensor]]:
        """Code that has run before runs at its own speed. The list gets the tensors that it changed with no copy."""
        lost: list[Tensor] = []
        uncopied = [t for t in self.tensors if not t.is_inference() and t.untyped_storage()._cdata in self.old]
        versions, self.is_paused = [tensor._version for tensor in uncopied], True
        try:
            with _disable_current_modes():
                yield lost
        finally:
            self.is_paused = False
            changed = (t for t, version in zip(uncopied, versions, strict=True) if t._version != version)
            lost += [tensor for tensor in changed if tensor.untyped_storage()._cdata in self.old]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for at, declared in enumerate(getattr(getattr(op, "_schema", None), "arguments", ())):
            # Batch norm updates its running statistics without saying so.
            if (declared.alias_info and declared.alias_info.is_write) or declared.name.startswith("running_"):
                self.keep(args[at] if at < len(args) else (kwargs or {}).get(declared.name))
        return op(*args, **(kwargs or {}))


@contextmanager
def tensors_restored(device: torch.device) -> Iterator[UndoWrites]:
    """Afterwards every tensor that existed has its values, version and `.grad` back.

    So has each optimizer its state, and so have the global generators.
    """
    objects = gc.get_objects()
    tensors, optimizers = list(dense_tensors(objects)), [o for o in objects if issubclass(type(o), Optimizer)]
    del objects
    gradients = [(t, t.grad) for t in tensors if t.is_leaf and t.requires_grad]
    undo = UndoWrites(tensors + [grad for _, grad in gradients if grad is not None and grad.layout == torch.strided])
    with Patches() as patches:

        @patches.around(output_code.CompiledFxGraph, "__call__")
        def call(original: Any, compiled: Any, inputs: Any) -> Any:
            if undo.is_paused and id(compiled) in undo.graphs_seen:
                return original(compiled, inputs)
            undo.graphs_seen.add(id(compiled))
            undo.keep([inputs[at] for at in compiled.mutated_input_idxs])
            with _disable_current_modes():
                return original(compiled, inputs)

        @patches.around(jit.JITFunction, "run")
        @torch._dynamo.disable
        def launch(original: Any, *args: Any, **kwargs: Any) -> Any:
            if not undo.is_paused:
                undo.keep([getattr(value, "base", value) for value in (*args, *kwargs.values())])
            return original(*args, **kwargs)

        versioned = tuple(t for t in tensors if not t.is_inference())
        patches.enter_context(torch.autograd._unsafe_preserve_version_counter(versioned))
        patches.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        patches.callback(random.setstate, random.getstate())
        patches.callback(numpy.random.set_state, numpy.random.get_state())
        for optimizer in optimizers:
            state = getattr(optimizer, "state", {})  # a wrapper around an optimizer may have neither
            for table in (state, *state.values(), *getattr(optimizer, "param_groups", ())):
                if isinstance(table, dict):
                    patches.callback(_refill, table, dict(table))
        try:
            with undo:
                yield undo
        finally:
            for storage, copy in undo.copies:
                storage.resize_(copy.nbytes()) if storage.nbytes() != copy.nbytes() else None
                storage.copy_(copy)
            for tensor, grad in gradients:
                tensor.grad = grad


def _refill(table: dict[Any, Any], content: dict[Any, Any]) -> None:
    table.clear()
    table.update(content)
