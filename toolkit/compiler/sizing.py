"""Winners for dynamic sizes: finding them whatever size Inductor compiled for, and picking one at each launch."""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from toolkit.compiler.plan import SizedChoice
from toolkit.kernels.generated import GeneratedKernel

_HINTS = re.compile(r"size_hints=\{[^}]*\}")
_NAME = re.compile(r"def \w+")


def matching(kernel: GeneratedKernel, sized: Sequence[SizedChoice]) -> list[tuple[SizedChoice, GeneratedKernel]]:
    """The choices that were made for this code, each with the kernel as it was when it was tuned.

    A kernel's key has its size hints, which follow the first call's sizes. They steer heuristics and nothing else.
    """
    code = _NAME.sub("", kernel.listing, 1) if sized else ""
    alike = [each for each in sized if _NAME.sub("", each.source, 1) == code]
    named = [each for each in alike if each.source == kernel.listing]  # a model may have this code twice
    hinted = ((each, _hinted(kernel, each.sizes)) for each in named or alike)
    return [(each, tuned) for each, tuned in hinted if tuned.key == each.key]


def _hinted(kernel: GeneratedKernel, sizes: Mapping[str, int]) -> GeneratedKernel:
    hints = {axis: 1 << (sizes.get(f"{axis}numel", 1) - 1).bit_length() for axis in kernel.entries("size_hints")}
    return kernel.with_text(_HINTS.sub(f"size_hints={hints}", kernel.text, 1))


class BySize:
    """Launches the kernel that was tuned at the nearest sizes. `on_outside` is told of sizes beyond all of those."""

    def __init__(
        self,
        kernel: GeneratedKernel,
        launched: Sequence[tuple[Mapping[str, int], Any]],
        on_outside: Callable[[str], None] | None,
    ) -> None:
        self._launched, self._on_outside = launched, on_outside
        self._names = [f"{axis}numel" for axis in kernel.entries("size_hints")]
        self._sizes_of = operator.itemgetter(*map(kernel.parameters.index, self._names))
        self._runs: dict[Any, Callable[..., Any]] = {}
        hints = {name: kernel.meta("size_hints", name.removesuffix("numel")) for name in self._names}
        self.toolkit_choice = self._nearest(hints).toolkit_choice  # what `tk.inspect` shows

    def run(self, *args: Any, **kwargs: Any) -> Any:
        sizes = self._sizes_of(args)
        return (self._runs.get(sizes) or self._choose(sizes))(*args, **kwargs)

    def _choose(self, key: Any) -> Callable[..., Any]:
        sizes = dict(zip(self._names, key if isinstance(key, tuple) else (key,), strict=True))
        for name, size in sizes.items():
            swept = [each.get(name, 1) for each, _ in self._launched]
            if self._on_outside and not min(swept) <= size <= max(swept):
                self._on_outside(f"{name} is {size:,}, and was swept from {min(swept):,} to {max(swept):,}")
        self._runs[key] = self._nearest(sizes).run
        return self._runs[key]

    def _nearest(self, sizes: Mapping[str, int]) -> Any:
        def distance(tuned: Mapping[str, int]) -> float:
            return sum(abs(math.log(max(size, 1) / max(tuned.get(name, 1), 1))) for name, size in sizes.items())

        return min(self._launched, key=lambda each: distance(each[0]))[1]
