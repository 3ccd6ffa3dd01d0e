"""Where a call is compiled and run: in this process, in a child for the CPU, or in a child on a fake GPU."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from toolkit._seam import writes
from toolkit._seam.dynamo import isolation
from toolkit._seam.fake_gpu import device, launches, placement, timings
from toolkit._seam.inductor import setup
from toolkit._seam.triton import driver
from toolkit.compiler import counting
from toolkit.compiler.fake_gpu import attention, guesses, mirror, shim
from toolkit.compiler.fake_gpu.host import OnHost
from toolkit.errors import ToolkitError
from toolkit.patching import Patches
from toolkit.processes import ask_parent, isolated, isolated_map
from toolkit.processes.failures import shorten
from toolkit.records.target import Target

T = TypeVar("T")
_CPU, _GPU = torch.device("cpu"), torch.device("cuda", 0)
Context = contextlib.AbstractContextManager[Any]


class Where:
    """This process as it is: what is compiled uses the user's caches, and stays compiled."""

    keeps_what_it_compiles = True
    allows_cuda_graphs = False

    def run(self, work: Callable[[Patches], T], inputs: Sequence[Tensor] = ()) -> T:
        """`work(patches)` on `inputs`. What it adds to `patches` lasts until it returns."""
        with Patches() as patches, driver.allocator_restored():
            return work(patches)


@dataclass(frozen=True)
class OwnDevice(Where):
    """This process, on the tensors' own device. Afterwards the caches and Dynamo are as they were.

    With `undo`, so are all tensors.
    """

    device: torch.device
    undo: bool = True
    allows_cuda_graphs: bool = False
    keeps_what_it_compiles = False

    def run(self, work: Callable[[Patches], T], inputs: Sequence[Tensor] = ()) -> T:
        def apart(patches: Patches) -> T:
            setup.use_private_caches(patches, "inductor-on-gpu")
            isolation.compile_apart(patches)
            patches.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self.undo:
                patches.enter_context(writes.tensors_restored(self.device))
            return work(patches)

        try:
            return super().run(apart)
        except Exception as error:
            raise shorten(error) from None


class InChild(Where):
    """A forked child, which sees the notebook's ops as they are, and whose patches are never undone."""

    keeps_what_it_compiles = False

    def run(self, work: Callable[[Patches], T], inputs: Sequence[Tensor] = ()) -> T:
        gpu_tensors = self._prepare()

        def in_child() -> tuple[T, counting.Counts]:
            with self._enter(patches := Patches(), inputs, gpu_tensors):
                return work(patches), counting.latest()

        result, counts = isolated(in_child, serve=gpu_tensors.read)
        counting.adopt(counts)
        return result

    def map(
        self, jobs: Sequence[Callable[[], T]], timeout_s: float, setup: Callable[[Patches], object]
    ) -> list[T | ToolkitError]:
        """Each job's result or error, from one child after `setup`. After a crash, a new child takes the next job."""
        gpu_tensors, contexts = self._prepare(), []

        def enter() -> None:
            contexts.append(self._enter(patches := Patches(), (), gpu_tensors))
            setup(patches)

        def run(job: Callable[[], T]) -> T:
            with contexts[0]:
                return job()

        return isolated_map(run, jobs, workers=1, timeout_s=timeout_s, setup=enter, serve=gpu_tensors.read)

    def _prepare(self) -> mirror.Mirror:
        """In the parent: do once what each child would repeat."""
        setup.warm_up()
        return mirror.Mirror()

    def _enter(self, patches: Patches, inputs: Sequence[Tensor], gpu_tensors: mirror.Mirror) -> Context:
        """In the child: set it up, and return the context to work in."""
        raise NotImplementedError


@dataclass(frozen=True)
class Cpu(InChild):
    """Inductor generates C++. With `threads` it is for that many, and only to be read, since a fork has one."""

    threads: int | None = None

    def _enter(self, patches: Patches, inputs: Sequence[Tensor], gpu_tensors: mirror.Mirror) -> Context:
        hide_the_gpu()
        setup.compile_in_child(patches)
        if self.threads is not None:
            patches.set(torch, get_num_threads=lambda: self.threads)
        isolation.start_afresh()
        if any(tensor.is_meta for tensor in inputs):
            placement.trace_as(patches, _CPU)
            placement.trace_devices_as(patches, {"meta"}, _CPU, _announce_cpu_device)
            return OnHost("meta")
        return contextlib.nullcontext() if self.threads is None else OnHost("cpu")


@dataclass(frozen=True)
class FakeGpu(InChild):
    """CPU, meta and CUDA tensors are traced as tensors on `target`. Wrappers run on the host, and launch nothing.

    Some inputs stay on the host: CPU tensors beside CUDA ones, and 0-d CPU tensors beside meta ones.
    """

    target: Target

    def _prepare(self) -> mirror.Mirror:
        shim.build_shim()
        return super()._prepare()

    def _enter(self, patches: Patches, inputs: Sequence[Tensor], gpu_tensors: mirror.Mirror) -> Context:
        devices = {tensor.device.type for tensor in inputs}
        for tensor in inputs:
            if "cuda" in devices or ("meta" in devices and tensor.ndim == 0):
                placement.keep_on_host(tensor)
        cudnn_version = 0 if self.target.is_amd else device.cudnn_version()
        shim.install_shim(self.target.is_amd, cudnn_version)
        device.answer_for(patches, self.target, guesses.announce)
        setup.compile_in_child(patches)
        placement.trace_as(patches, _GPU)
        placement.keep_data_off_the_gpu(patches)
        attention.choose_as(self.target, cudnn_version)
        timings.decide_untimed(patches, guesses.announce, guesses.should_pad)
        if "cuda" not in devices:
            placement.trace_devices_as(patches, {"cpu", *devices}, _GPU, _announce_cpu_device)
        gpu_tensors.move_to_host(ask_parent)
        isolation.start_afresh()
        mode = OnHost("meta" if "meta" in devices else "cpu", gpu_tensors.fetch)
        launches.run_wrappers_on_host(patches, mode.device, gpu_tensors.fetch)
        return mode


def _announce_cpu_device(name: str) -> None:
    guesses.announce(f"{name} is the CPU, and is taken to mean the GPU, as CPU tensors are")


def hide_the_gpu() -> None:
    """A fork cannot use CUDA, and Dynamo would save the GPU's random state even to compile for the CPU."""
    if torch.cuda.device_count():
        Patches().set(torch.cuda, is_available=lambda: False, device_count=lambda: 0)
        Patches().set(torch.accelerator, is_available=lambda: False)
