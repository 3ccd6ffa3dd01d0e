"""Which real tensors count as being on the GPU while a function is traced: all, but for those marked as the host's."""

import dataclasses
from typing import Any

import torch
from torch._dynamo import source as sources
from torch._dynamo.variables import builder, constant
from torch._subclasses import fake_tensor, meta_utils
from torch.distributed import device_mesh

from toolkit._seam.fake_gpu import guesses
from toolkit._seam.inductor.watching.names import users_name
from toolkit._seam.patching import Patches

CARD = torch.device("cuda", 0)

# Dynamo wraps Python floats, random numbers and numpy arrays in CPU tensors.
_WRAPPED = (sources.FloatTensorSource, sources.RandomValueSource, sources.NumpyTensorSource)


def keep_on_host(tensor: torch.Tensor) -> None:
    """Trace this tensor, and its views, as the CPU tensor that it is."""
    if tensor.device.type == "cpu" and torch._C._has_storage(tensor):
        vars(tensor.untyped_storage())["toolkit_on_host"] = True


def _is_on_host(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and "toolkit_on_host" in vars(tensor.untyped_storage())


def trace_as(patches: Patches, device: torch.device = CARD) -> None:
    """Only descriptions change. The tensors stay where they are, so guards and graph breaks work as ever."""

    @patches.around(fake_tensor.FakeTensorConverter, "from_real_tensor")
    def convert(original: Any, self: Any, mode: Any, t: Any, make_constant: bool = False, *args: Any, **kw: Any) -> Any:
        if make_constant or isinstance(kw.get("source"), _WRAPPED):
            keep_on_host(t)
        return original(self, mode, t, make_constant, *args, **kw)

    @patches.around(meta_utils.MetaTensorDescriber, "describe_tensor")
    def describe(original: Any, self: Any, tensor: torch.Tensor, **options: Any) -> Any:
        description = original(self, tensor, **options)
        if fake_tensor.is_fake(tensor) or _is_on_host(tensor):
            return description
        return dataclasses.replace(description, device=device)


def trace_devices_as(patches: Patches, types: set[str], device: torch.device = CARD) -> None:
    """A device that was read from a tensor outside the graph, as a KV cache keeps one, follows the tensors."""
    if device.type == "cuda" and torch.distributed.is_available():  # a DTensor moves its data to its mesh's device
        patches.set(device_mesh.DeviceMesh, device_type=property(lambda mesh: "cuda"))

    @patches.around(builder.VariableBuilder, "wrap_literal")
    def wrap(original: Any, self: Any, value: Any) -> Any:
        variable = original(self, value)
        if not isinstance(value, torch.device) or value.type not in types:
            return variable
        if value.type == "cpu":  # it may also have been meant as the host
            name = users_name(self.source.name)
            guesses.announce(f"{name} is the CPU, and is taken to mean the GPU, as CPU tensors are")
        return constant.ConstantVariable.create(device, source=self.source)
