"""torch.export and AOTInductor, with changes to the graph that Dynamo captures."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import _trace

from toolkit.errors import SeamError
from toolkit.patching import Patches


def export(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    changes: Sequence[Callable[[torch.fx.Graph], None]],
) -> Any:
    """`changes` are written for Dynamo's graph of torch functions, which only a strict export has."""
    changed = []
    with Patches() as patches:

        @patches.around(_trace, "_export_to_torch_ir")
        def change(original: Any, *args: Any, **kwargs: Any) -> Any:
            captured = original(*args, **kwargs)
            for each in changes:
                each(captured.graph)
            captured.recompile()
            changed.append(captured)
            return captured

        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=bool(changes))
    if changes and not changed:
        raise SeamError(
            "torch.export captured no graph with Dynamo, so nothing was substituted. Use a supported torch."
        )
    return program


def compile_and_package(program: Any, path: str) -> None:
    torch._inductor.aoti_compile_and_package(program, package_path=path)


def load(path: str) -> Any:
    return torch._inductor.aoti_load_package(path)
