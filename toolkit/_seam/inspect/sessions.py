"""The three ways to capture a call: in a child for a target or for the CPU, and in this process on a real card."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._inductor import config
from torch.autograd.function import BackwardCFunction

from toolkit._seam.inspect import compiling, launches, on_card, placement, pretend
from toolkit._seam.inspect.capture import Capture
from toolkit._seam.inspect.host import OnHost
from toolkit._seam.inspect.patching import Patches


def prepare_cpu(patches: Patches, threads: int, from_meta: bool) -> OnHost:
    """In a child: generate C++ for the parent's number of threads."""
    pretend.use_private_caches(patches, "inductor")
    config.compile_threads = 1
    patches.set(torch, get_num_threads=lambda: threads)
    compiling.start_afresh()
    pretend.defer_attention_patterns(patches)
    if from_meta:
        placement.trace_as(patches, torch.device("cpu"))
        placement.trace_devices_as(patches, {"meta"}, torch.device("cpu"))
    return OnHost("meta" if from_meta else "cpu")


def capture_unrun(host: OnHost, backward: bool) -> tuple[Capture, Patches]:
    """In a child that `host` is active in: compile, and run no more than it takes to reach every graph."""
    patches = Patches()
    launches.load_without_compiling(patches)
    capture = Capture(patches, host)
    torch._functorch.config.force_non_lazy_backward_lowering = backward
    return capture, patches


def finish_unrun(capture: Capture, outputs: Any, inputs: list[torch.Tensor], backward: bool) -> None:
    if backward and not _backward_has_run(capture):
        nodes: Any = compiling.backward_nodes(compiling.differentiable(outputs), inputs)
        # Backward graphs are compiled already. Only an autograd.Function outside them can launch anything more.
        if any("CompiledFunction" not in node.name() and isinstance(node, BackwardCFunction) for node in nodes):
            compiling.run_backward(outputs, inputs)


@contextmanager
def capturing_on_card(device: torch.device, undo: bool) -> Iterator[tuple[Capture, Patches]]:
    """Compile and run for real. Caches, Dynamo's entries and, with `undo`, tensors are afterwards as they were."""
    with Patches() as patches:
        pretend.use_private_caches(patches, "inductor-on-card")
        on_card.compile_apart(patches)
        patches.enter_context(torch.autograd.set_multithreading_enabled(False))
        if undo:
            patches.enter_context(on_card.tensors_restored(device))
        yield Capture(patches, None), patches


def finish_on_card(capture: Capture, outputs: Any, inputs: list[torch.Tensor], backward: bool) -> None:
    if backward and not _backward_has_run(capture):
        compiling.run_backward(outputs, inputs)


def _backward_has_run(capture: Capture) -> bool:
    """A training step calls `.backward()` itself."""
    return any(draft.ran and draft.direction == "backward" for draft in capture.graphs)
