"""Which rewrites to try together."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from toolkit import machine
from toolkit.autotune.rewrites import pdl, seeds
from toolkit.autotune.rewrites.kernel import REWRITES, Declined, Kernel, lookup, need
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.kernels.edits import Edit
from toolkit.kernels.source import KernelSource

MOST_VARIANTS = 6

# The shapes that a kernel may take, best guess first. A shape counts only if each rewrite without a "?" applies.
_SHAPES = (
    "block_max? one_pass row_pieces",
    "block_max? one_pass peel_rows?",
    "block_max? peel_rows evict_first?",
    "block_max evict_first?",
    "join_channels prefetch",
    "join_channels",
    "shared_count prefetch",
    "shared_count",
    "evict_first? group_loads",
    "looped",
    "scan_in_runs",
    "hoist_loads row_pieces?",
    "row_pieces",
    "share_planes",
    "uniform_index",
    "",
    "evict_first",
)
# Cheaper arithmetic goes on top of every shape.
_EXACT = ("row_reciprocal", "native_max")
_ARITHMETIC = ("quick_tanh", "quick_erf", "quick_sigmoid", "row_reciprocal", "quick_exp", "native_max")
_LAST = ("whole_blocks",)  # it leaves a branch, which the others decline
_APPROXIMATE = ("approx_tanh", "approx_sigmoid", "row_reciprocal", "approx_divide", "approx_exp")


@dataclass(frozen=True)
class Variant:
    """A rewritten kernel module. `axes` replaces the tuner's values for its keys; `seeds` are configs to try first."""

    names: tuple[str, ...]
    source: str
    axes: dict[str, tuple[int, ...]]
    seeds: tuple[dict[str, int], ...]
    approximate: bool
    original: KernelSource | None = field(default=None, compare=False, repr=False)

    def apply(self, fn: Any, config: Mapping[str, int] | None = None) -> Any:
        """`fn` compiled with this variant in the place of the kernel that it was made from. It needs no GPU.

        It launches with its first seed, and `config` on top of that. Its results are not checked: `tk.check` does.

        >>> tk.emulate(variants(kernel.module, kernel.name)[0].apply(fn), x)
        """
        machine.require("variant.apply", "torch", "triton")
        from toolkit.compiler import callables
        from toolkit.compiler.plan import KernelChoice, Plan
        from toolkit.kernels.generated import generated_kernel

        if self.original is None or not callable(fn):
            raise ToolkitError("Apply a variant from rewrites.variants or rewrites.rebuild to a function or module.")
        original = generated_kernel(self.original.text, self.original.name)
        kernel = original.with_text(self.source)
        chosen = {**kernel.limits.proposed[0], **(self.seeds[0] if self.seeds else {}), **(config or {})}
        outside = (f"{key} must be one of {values}" for key, values in self.axes.items() if chosen[key] not in values)
        if reason := kernel.limits.why_illegal(chosen) or next(outside, ""):
            raise ToolkitError(f"This variant cannot launch with {chosen}: {reason}. Start from one of its seeds.")
        choice = KernelChoice(chosen, Rewrites(self.names), kernel.key)
        return callables.apply(fn, Plan(kernels={original.key: choice}))


@dataclass(frozen=True)
class Rewrites:
    """Rewrites by name, as a plan and a saved tuning hold them."""

    names: tuple[str, ...]

    @classmethod
    def named(cls, name: str) -> "Rewrites":
        return cls(tuple(name.split("+")))

    @property
    def name(self) -> str:
        return "+".join(self.names)

    def apply(self, text: str, kernel_name: str) -> str:
        return rebuild(text, kernel_name, self.names).source


@dataclass(frozen=True)
class _Draft:
    kernel: Kernel
    source: str
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: str, name: str) -> "_Draft":
        kernel = Kernel(source, name)
        return cls(kernel, kernel.source())

    def then(self, name: str) -> "_Draft":
        kernel = Kernel(self.source, self.kernel.function.name)
        kernel.axes, kernel.seeds = dict(self.kernel.axes), list(self.kernel.seeds)
        with pdl.set_aside(kernel):
            before = kernel.source()
            lookup(name).edit(kernel)
            need(kernel.source() != before, "something to change")
        return _Draft(kernel, kernel.source(), (*self.names, name))

    def attempt(self, name: str) -> "_Draft | None":
        try:
            return self.then(name)
        except Declined:
            return None
        except Exception as error:  # one broken rewrite must not end a tuning
            message = f"The rewrite {name} is left out for {self.kernel.function.name}: it raised {error!r}."
            warnings.warn(message, ToolkitWarning, stacklevel=2)
            return None

    def variant(self, original: KernelSource) -> Variant:
        approximate = any(lookup(name).approximate for name in self.names)
        return Variant(self.names, self.source, self.kernel.axes, seeds.whole(self.kernel), approximate, original)


def variants(source: str, name: str, approximate: bool = False) -> list[Variant]:
    """The most promising rewritten forms of one kernel module, best guess first.

    At most six come from the built-in rewrites, and up to two more from each of your own.

    >>> [variant.names for variant in variants(source, name)]
    [('block_max', 'peel_rows', 'evict_first'), ('block_max', 'evict_first')]
    """
    try:
        start = _Draft.of(source, name)
    except (Declined, SyntaxError, ValueError, IndexError):
        return []
    tried: dict[tuple[str, ...], _Draft | None] = {}

    def follow(draft: _Draft, steps: Sequence[str]) -> _Draft | None:
        for step in steps:
            key = (*draft.names, step.rstrip("?"))
            if key not in tried:
                tried[key] = draft.attempt(key[-1])
            if tried[key] is None and not step.endswith("?"):
                return None
            draft = tried[key] or draft
        return draft

    def topped(draft: _Draft, steps: Sequence[str]) -> _Draft:
        return follow(draft, [f"{step}?" for step in steps]) or draft

    shapes = [draft for shape in _SHAPES if (draft := follow(start, shape.split()))]
    # What does not apply to Inductor's own kernel applies to no shape of it, but for what one_pass brings in.
    arithmetic = [step for step in _ARITHMETIC + _LAST if step == "quick_exp" or follow(start, [step])]
    drafts = [topped(shape, arithmetic) for shape in shapes[:MOST_VARIANTS]]
    if approximate:
        rough = [topped(shape, [*_APPROXIMATE, *arithmetic]) for shape in shapes[:2]]
        drafts = [draft for draft in rough if any(lookup(n).approximate for n in draft.names)] + drafts
    if shapes[0].names:  # in case the tuner finds the cheaper arithmetic too far from float64
        drafts.append(topped(shapes[0], _EXACT + _LAST))
    chosen = list({draft.names: draft for draft in drafts if draft.names}.values())[:MOST_VARIANTS]
    own = [r.name for r in REWRITES.values() if not r.built_in and (approximate or not r.approximate)]
    extra = [draft for step in own for base in [start, *chosen[:1]] if (draft := base.attempt(step))]
    return [draft.variant(KernelSource(source, name)) for draft in extra + chosen]


def rebuild(source: str, name: str, names: Sequence[str]) -> Variant:
    """The variant that these rewrites make, in this order.

    >>> rebuild(source, name, ["block_max", "peel_rows"]).source
    """
    if isinstance(names, str):
        names = [names]
    steps = [lookup(step).name for step in names]
    try:
        draft = _Draft.of(source, name)
    except (Declined, SyntaxError, ValueError, IndexError) as error:
        raise ToolkitError(f"This source is no module of a generated kernel named {name}: {error}.") from None
    for step in steps:
        try:
            draft = draft.then(step)
        except Declined as reason:
            raise ToolkitError(f"The rewrite {step} does not apply to {name}: {reason}. Tune again.") from None
        except Exception as error:
            raise ToolkitError(f"The rewrite {step} raised {error!r} on {name}. Fix it, or tune again.") from error
    return draft.variant(KernelSource(source, name))


def describe(names: Sequence[str]) -> str:
    """What a variant does and why that is faster, in a sentence or two for each rewrite."""
    if names and Edit.named(names[0]):
        return "Your edit of the kernel."
    known = [REWRITES[name].summary if name in REWRITES else f"Applies {name}, which is not defined." for name in names]
    return " ".join(known) or "Inductor's own code."
