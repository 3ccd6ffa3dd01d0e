"""From the launches of Inductor's kernels to the tasks of tuning them."""

from collections import Counter
from collections.abc import Mapping

from toolkit.autotune import rewrites
from toolkit.autotune.jobs import Job, Launchable
from toolkit.autotune.rewrites.combine import Rewrites
from toolkit.autotune.settings import Settings
from toolkit.autotune.space import Axes, Space, constrain
from toolkit.autotune.tasks import launch_spaces
from toolkit.autotune.tasks.recording import LaunchedKernel
from toolkit.autotune.tasks.task import Pruned, Task, VariantSearch, check_grid
from toolkit.compiler.plan import KernelChoice
from toolkit.compiler.switching import is_foreach
from toolkit.digests import digest
from toolkit.errors import ToolkitError
from toolkit.kernels.generated import GeneratedKernel
from toolkit.kernels.limits import OPTIONS
from toolkit.records.tuning import DEFAULT, Config, KernelTuning

MOST_REWRITTEN = 12
# A foreach kernel has no loop to pipeline, and its block is fixed. Fewer warps take many seconds to compile.
_FOREACH = {"num_warps": (4, 8), "num_stages": (1,)}
NO_KERNELS = (
    "This function launches no Triton kernel that can be tuned: its work is all in library calls or outside "
    "the compiled graph. tk.inspect shows where. options={'max_autotune': True} lets matmuls become templates."
)


def make_tasks(
    launched: list[LaunchedKernel], settings: Settings, axes: Axes, chosen: Mapping[str, KernelChoice]
) -> list[Task]:
    """Rewrites are searched for the kernels with most at stake. Variants that the user has `chosen` always are.

    A job has no buffers yet.
    """
    known = {*OPTIONS, *(name for one in launched for name in one.kernel.limits.proposed[0])}
    if unknown := axes.keys() - known:
        raise ToolkitError(
            f"No kernel of this function has {min(unknown)!r}. space= can set {', '.join(sorted(known))}."
        )
    heaviest = sorted(launched, key=lambda one: -one.weight)[:MOST_REWRITTEN]
    counts: Counter[str] = Counter()
    tasks = []
    for one in launched:
        kernel, variants = one.kernel, {}
        if settings.variants and one in heaviest and one.weight >= heaviest[0].weight / 50:
            variants = {v.names: v for v in rewrites.variants(kernel.text, kernel.name, bool(settings.approximate))}
        if (choice := chosen.get(kernel.key)) and isinstance(choice.change, Rewrites):
            variants[choice.change.names] = rewrites.rebuild(kernel.text, kernel.name, choice.change.names)
        elif choice and choice.change:  # an edit by hand
            names, text = (choice.change.name,), choice.change.apply(kernel.text, kernel.name)
            variants[names] = rewrites.Variant(names, text, {}, (dict(choice.config),), False)  # type: ignore[arg-type]
        counts[kernel.name] += 1
        name = kernel.name + (f" ({counts[kernel.name]})" if counts[kernel.name] > 1 else "")
        tasks.append(_task(one, name, settings, axes, [] if kernel.limits.order_is_fixed else [*variants.values()]))
    return tasks


def matmul_sizes(kernel: GeneratedKernel) -> tuple[int, int, int] | None:
    """The (M, N, K) of a matmul template."""
    if kernel.geometry is None or kernel.geometry.family != "matmul":
        return None
    return kernel.geometry.facts["M"], kernel.geometry.facts["N"], kernel.geometry.facts["K"]


def inductors_configs(launched: LaunchedKernel) -> list[Config]:
    """The config that Inductor launched, then those that it proposed, each with the template blocks that can change."""
    kernel, geometry = launched.kernel, launched.kernel.geometry
    configs = [launched.default, *kernel.limits.proposed]
    if geometry is None:
        return configs
    # The grid is recomputed for other blocks. Unless that reproduces Inductor's own, the blocks stay as they are.
    if geometry.programs(geometry.blocks) == kernel.bind(launched.default, launched.args)[1][0]:
        return [{**geometry.blocks, **config} for config in configs]
    return [{name: value for name, value in config.items() if name not in geometry.blocks} for config in configs]


def _task(
    launched: LaunchedKernel, name: str, settings: Settings, axes: Axes, variants: list[rewrites.Variant]
) -> Task:
    kernel, limits = launched.kernel, launched.kernel.limits
    default, *proposed = inductors_configs(launched)
    favoured = [config for config in settings.favoured.get(name, ()) if not limits.why_illegal(config)]
    required = [default] if limits.order_is_fixed else [default, *proposed, *favoured]
    own_axes = {name: _FOREACH[name] for name in _FOREACH.keys() - axes.keys()} if is_foreach(kernel) else {}
    others = constrain(launch_spaces.candidates(limits, default, own_axes, axes), settings.constraints)
    searches = [_search(launched, kernel, DEFAULT, Space.of(required, others))]
    twin = None
    if variants and (twin_source := rewrites.float64_twin(kernel.text, kernel.name, compact=True)):
        twin = Launchable(kernel.with_text(twin_source), default, "float64")
        searches += [found for variant in variants if (found := _variant_search(launched, variant, settings, axes))]
    about = KernelTuning(
        name,
        kernel.key,
        kernel.geometry.family if kernel.geometry else kernel.category,
        trials=(),
        default=default,
        proposed=tuple(proposed),
        launches=launched.launches,
        bytes_moved=launched.bytes_moved,
        direction=launched.direction,
        code_shape=launched.code_shape,
        matmul=matmul_sizes(kernel),
        source=kernel.listing,
        sizes=launched.sizes,
    )
    task = Task(about, searches, None, digest(launched.args, settings.tolerance), trusted=True, favoured=favoured)
    task.stake_us = launched.stake_us
    if settings.target is None:
        task.reference = Launchable(kernel, default)
        task.job = Job(
            kernel.key,
            launched.args,
            (),
            kernel.scratch,
            tolerance=settings.tolerance,
            timeout_s=settings.timeout_s,
            twin=twin,
            slack=settings.slack,
        )
    return task


def _variant_search(
    launched: LaunchedKernel, variant: rewrites.Variant, settings: Settings, axes: Axes
) -> VariantSearch | None:
    kernel = launched.kernel.with_text(variant.source)
    base = kernel.limits.proposed[0]
    others = launch_spaces.candidates(kernel.limits, base, variant.axes, axes)
    seeds = [] if axes else [{**base, **seed} for seed in variant.seeds]
    space = Space.of(constrain(seeds, settings.constraints), constrain(others, settings.constraints))
    search = _search(launched, kernel, Rewrites(variant.names).name, space, variant.approximate)
    search.key, search.source, search.explanation = kernel.key, kernel.listing, rewrites.describe(variant.names)
    return search if len(space) else None


def _search(
    launched: LaunchedKernel, kernel: GeneratedKernel, name: str, space: Space, approximate: bool = False
) -> VariantSearch:
    def candidate(config: Config) -> Launchable:
        if name != DEFAULT or config != space.configs[0]:  # Inductor's own choice has run already
            if reason := kernel.limits.why_illegal(config):
                raise Pruned(reason)
            check_grid(kernel.bind(config, launched.args)[1])
        return Launchable(kernel, config, name, approximate)

    return VariantSearch(name, space, candidate)
