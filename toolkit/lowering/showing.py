"""What an op shows of itself: its schema, and the loops that it lowers to for a GPU."""

from collections.abc import Sequence
from typing import Any

import torch

from toolkit._seam.inductor.lowering import loops as inductor
from toolkit.lowering import dtypes, emit
from toolkit.lowering.definition import Definition
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.signature import TensorType
from toolkit.records.op import OpListing


def listing(definition: Definition, schema: str, types: Sequence[Any] | None, strict: bool) -> OpListing:
    """The listing for arguments of these types. Unless `strict`, an error is shown and not raised."""
    types = types or (definition.example.types if definition.example else next(definition.guesses()))
    names = [parameter.name for parameter in definition.op_parameters][: len(types)]
    described = [
        f"{name}: {dtypes.name(t.dtype)}{list(t.shape)}" if isinstance(t, TensorType) else f"{name}={t!r}"
        for name, t in zip(names, types, strict=True)
    ]
    try:
        program = definition.trace(types)
    except DefinitionError as error:
        if strict:
            raise
        return OpListing(definition.name, schema, tuple(described), (), str(error))
    tensors = {name: t for name, t in zip(names, types, strict=True) if isinstance(t, TensorType)}

    def lower(boxes: dict[str, Any]) -> Any:
        return emit.lower(program, [boxes.get(name) for name in names], torch.device("cpu"), triton=True) or []

    return OpListing(definition.name, schema, tuple(described), tuple(inductor.loops_of(tensors, lower)))
