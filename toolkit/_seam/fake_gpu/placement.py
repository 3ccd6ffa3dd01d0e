"""Which real tensors count as being on the GPU while a function is traced: all, but for those marked as the host's."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import source as sources
from torch._dynamo.variables import builder, constant, optimizer
from torch._inductor import graph
from torch._inductor.fx_passes import joint_graph
from torch._subclasses import fake_tensor, meta_utils
from torch.distributed import device_mesh
from torch.fx.experimental import proxy_tensor

from toolkit._seam.fake_gpu.dispatch import RedirectCuda
from toolkit._seam.inductor.watching.names import users_name
from toolkit.patching import Patches

# Dynamo wraps Python floats, random numbers and numpy arrays in CPU tensors.
_WRAPPED = (sources.FloatTensorSource, sources.RandomValueSource, sources.NumpyTensorSource)


def keep_on_host(tensor: torch.Tensor) -> None:
    """Trace this tensor, and its views, as the CPU tensor that it is."""
    if tensor.device.type == "cpu" and torch._C._has_storage(tensor):
        vars(tensor.untyped_storage())["toolkit_on_host"] = True


def trace_as(patches: Patches, device: torch.device) -> None:
    """Only descriptions change. The tensors stay where they are, so guards and graph breaks work as ever."""

    @patches.around(fake_tensor.FakeTensorConverter, "from_real_tensor")
    def convert(original: Any, self: Any, mode: Any, t: Any, make_constant: bool = False, *args: Any, **kw: Any) -> Any:
        if make_constant or isinstance(kw.get("source"), _WRAPPED):
            keep_on_host(t)
        return original(self, mode, t, make_constant, *args, **kw)

    @patches.around(meta_utils.MetaTensorDescriber, "describe_tensor")
    def describe(original: Any, self: Any, tensor: torch.Tensor, **options: Any) -> Any:
        description = original(self, tensor, **options)
        if fake_tensor.is_fake(tensor):
            return description
        on_host = torch._C._has_storage(tensor) and "toolkit_on_host" in vars(tensor.untyped_storage())
        return description if on_host else dataclasses.replace(description, device=device)


def trace_devices_as(patches: Patches, types: set[str], device: torch.device, on_cpu: Callable[[str], None]) -> None:
    """A device that was read from a tensor outside the graph, as a KV cache keeps one, follows the tensors.

    A CPU device may also have been meant as the host, so `on_cpu` gets the name of each one.
    """
    if device.type == "cuda" and torch.distributed.is_available():  # a DTensor moves its data to its mesh's device
        patches.set(device_mesh.DeviceMesh, device_type=property(lambda mesh: "cuda"))

    builder.VariableBuilder._type_dispatch_impl.cache_clear()  # after any compilation, it holds the unpatched method

    @patches.around(builder.VariableBuilder, "wrap_literal")
    def wrap(original: Any, self: Any, value: Any) -> Any:
        variable = original(self, value)
        if not isinstance(value, torch.device) or value.type not in types:
            return variable
        if value.type == "cpu":
            on_cpu(users_name(self.source.name))
        return constant.ConstantVariable.create(device, source=self.source)


def keep_data_off_the_gpu(patches: Patches) -> None:
    """Constant folding and tensor constants are where compiling would put real data on the device."""

    @patches.around(joint_graph.UniformValueConstantFolder, "run")
    def fold_on_the_host(run: Any, *args: Any, **kwargs: Any) -> Any:
        with RedirectCuda("cpu"):
            return run(*args, **kwargs)

    @patches.around(proxy_tensor, "unset_fake_temporarily")
    @contextlib.contextmanager
    def propagate_on_the_host(original: Any) -> Iterator[Any]:
        with original() as fake_mode, RedirectCuda("cpu"):
            yield fake_mode

    # Dynamo looks at an optimizer's real parameters to decide whether its step counts go on the GPU.
    @patches.around(optimizer.OptimizerVariable, "_set_capturable")
    def as_cuda_tensors(original: Any, *args: Any) -> None:
        with Patches() as briefly:
            briefly.set(torch.Tensor, is_cuda=property(lambda tensor: True))
            original(*args)

    patches.set(graph.GraphLowering, constant_name=lambda self, name, device: name)
