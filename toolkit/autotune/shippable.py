"""What a tuning and a sweep can both do with their plan: install it, and export a model with it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit import machine

if TYPE_CHECKING:  # these import Inductor, which reading a saved tuning must not need
    from toolkit.compiler.installing import Installation
    from toolkit.compiler.plan import TunedPlan


class Shippable:
    def tuned_plan(self) -> "TunedPlan":
        """The passes, settings and winners."""
        raise NotImplementedError

    def install(self, strict: bool = False) -> "Installation":
        """Apply the passes, settings and winners to every Inductor compilation of this process, until `.remove()`.

        One line says how much of the tuned time is covered. With `strict`, a tuning that does not apply raises.

        >>> with tk.load("step.json").install():
        ...     trainer.train()
        """
        machine.require("install", "torch", "triton")
        from toolkit.compiler import installing

        return installing.install(replace(self.tuned_plan(), strict=strict))

    def export(
        self,
        model: Any,
        args: tuple[Any, ...],
        path: str | os.PathLike[str],
        kwargs: Mapping[str, Any] | None = None,
        dynamic_shapes: Any = None,
        options: Mapping[str, Any] | None = None,
        strict: bool = False,
    ) -> Path:
        """Write an AOTInductor package for inference, with the passes and winners inside. It needs no toolkit to run.

        `model` keeps its own substitutions, passes and edits. `dynamic_shapes` is that of `torch.export.export`.

        >>> tuning.export(model, (ids,), "model.pt2")
        """
        machine.require("export", "torch", "triton", "compiler")
        from toolkit.compiler import exporting

        tuned = replace(self.tuned_plan(), strict=strict)
        return exporting.export(model, args, Path(path).expanduser(), kwargs, dynamic_shapes, options, tuned)
