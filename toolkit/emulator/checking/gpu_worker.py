"""Kernels on a real GPU, in a process of their own: a fork cannot use CUDA, and a bad kernel ends CUDA for good."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from toolkit.emulator.errors import EmulationError
from toolkit.errors import ToolkitError
from toolkit.kernels.generated import GeneratedKernel
from toolkit.processes import Child, transport
from toolkit.triton_configs import config_dict


class GpuWorker:
    """Starts its child at the first launch, and again after one has failed. The child ends when its parent does."""

    def __init__(self) -> None:
        self._index = torch.cuda.current_device()
        self._child: Child | None = None

    @contextlib.contextmanager
    def launch_after(self, kernel: Any, config: Any, args: tuple[Any, ...]) -> Iterator[None]:
        """Launch on the values that `args` have now, once the block has ended well, and write the results to them."""
        packed = transport.pack(args)
        request = pickle.dumps((GeneratedKernel.of(kernel), config_dict(config), packed))
        yield
        self._child = self._child or Child(partial(_start, self._index), spawn=True, quiet=True)
        try:
            results = self._child.ask(request)
        except ToolkitError as error:
            self.close()
            raise EmulationError(f"The kernel failed on the GPU: {str(error).splitlines()[0]}") from None
        for storage, data in zip(packed.storages, results, strict=True):
            storage[:] = data

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None


def _start(index: int) -> Callable[[bytes], list[Any]]:
    torch.cuda.set_device(index)
    return _launch


def _launch(request: bytes) -> list[Any]:
    """The bytes of each storage after the launch."""
    kernel, config, packed = pickle.loads(request)
    storages = [torch.from_numpy(data).cuda() for data in packed.storages]
    launch = kernel.launcher(config, torch.cuda.current_device())
    launch(*packed.unpack(storages), stream=torch.cuda.current_stream().cuda_stream)
    return [storage.cpu().numpy() for storage in storages]
