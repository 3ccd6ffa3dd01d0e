"""A strategy run against the times of an earlier tuning, with no GPU."""

from dataclasses import replace

from toolkit.autotune.space import Space, identity
from toolkit.autotune.strategies import Sampler, StrategyFactory
from toolkit.errors import ToolkitError
from toolkit.records.timing import Timing
from toolkit.records.tuning import DEFAULT, Finalist, KernelTuning, TuningRecord

# A live search asks for as many configs as it has cores before it learns any of their times.
BATCH = 12


def replay(record: TuningRecord, name: str, factory: StrategyFactory, trials: int | None, seed: int) -> TuningRecord:
    """The tuning that a strategy would have made of each kernel's default variant."""
    if record.basis == "compiled":
        raise ToolkitError("This tuning was compiled for a target and holds no times. Replay one that ran on a GPU.")
    kernels = tuple(_replay_kernel(kernel, factory, trials, seed) for kernel in record.kernels)
    return replace(
        record,
        basis="replayed",
        strategy=name,
        kernels=kernels,
        ended="finished",
        search_s=None,
        default=None,
        tuned=None,
    )


def _replay_kernel(kernel: KernelTuning, factory: StrategyFactory, limit: int | None, seed: int) -> KernelTuning:
    known = {identity(trial.config): trial for trial in kernel.trials if trial.variant == DEFAULT}
    first = [config for config in (kernel.default, *kernel.proposed) if config and identity(config) in known]
    # Sorted, because the order in which an earlier search met the configs gives away the good ones.
    space = Space.of(first, (known[key].config for key in sorted(known)))
    trials = []
    if known:
        sampler = Sampler(space, factory, seed, limit)
        while batch := sampler.take(BATCH):
            for index in batch:
                trials.append(trial := known[identity(space.configs[index])])
                sampler.tell(index, trial.median_us)
    timed = [Finalist(t.config, DEFAULT, Timing.of([t.median_us])) for t in trials if t.median_us]
    timed.sort(key=lambda finalist: finalist.timing.median_us)
    finalists = timed[:1] + [finalist for finalist in timed[1:] if finalist.config == kernel.default]
    return replace(
        kernel,
        trials=tuple(trials),
        finalists=tuple(finalists),
        space_size=len(space),
        winning_source="",
        winning_key="",
        explanation="",
    )
