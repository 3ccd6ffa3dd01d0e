"""What every tuning does, whatever is tuned: start the workers, search, judge, and write the record."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from toolkit import machine
from toolkit.autotune.executors import Workers
from toolkit.autotune.jobs import TrialKernels
from toolkit.autotune.measure.gpu import Gpu
from toolkit.autotune.search.loop import Ending, Search
from toolkit.autotune.search.store import Store
from toolkit.autotune.select import finalists
from toolkit.autotune.settings import Settings
from toolkit.autotune.space import identity
from toolkit.autotune.tasks.task import Task
from toolkit.records.tuning import DEFAULT, KernelTuning, TuningRecord

# It gives a batch's jobs their buffers, and returns the memory that a worker may take, if there is a limit.
Prepare = Callable[[list[Task]], int | None]
_LEAST_BATCH_S = 1.5
_MOST_BEYOND_BUDGET_S = 25  # for bringing the kernels their arguments, and for their finals


class TuningSession:
    """One tuning, on `gpu`, or for `settings.target` where that is None."""

    def __init__(self, settings: Settings, gpu: Gpu | None, workers: Workers, store: Store) -> None:
        self.settings, self.gpu, self._workers, self._store = settings, gpu, workers, store
        self.target = settings.target or machine.target_of()
        self.platform = machine.current_platform(self.target.name)
        self.ended: Ending = "finished"
        self.programs: TrialKernels = {}
        self._search_s: float | None = None
        self._copy_rate: float | None = None

    @classmethod
    @contextlib.contextmanager
    def open(cls, settings: Settings, tensors: Sequence[torch.Tensor]) -> Iterator["TuningSession"]:
        gpu = None if settings.target else Gpu.of(tensors)
        device = gpu.device if gpu else None
        with (
            contextlib.closing(Store(settings.store)) as store,
            contextlib.closing(settings.executor.start(device)) as workers,
            torch.cuda.device(device.index) if device else contextlib.nullcontext(),
        ):
            yield cls(settings, gpu, workers, store)

    def expect_generated_kernels(self) -> None:
        """Let the timing workers import Inductor while this one compiles the function."""
        for timer in self._workers.timers:
            timer.ask("import_inductor")

    @property
    def slots(self) -> int:
        """How many configs compile at once."""
        return self._workers.slots

    def search(self, batches: Sequence[list[Task]], prepare: Prepare = lambda batch: None) -> None:
        """Fill in each task's trials and finalists, a batch at a time. The workers are gone afterwards."""
        left_s, weights = self.settings.budget_s, [sum(task.weight_us for task in batch) for batch in batches]
        deadline = time.monotonic() + left_s + _MOST_BEYOND_BUDGET_S
        try:
            for place, batch in enumerate(batches):
                if self.ended == "interrupt":
                    break
                budget_s = left_s * weights[place] / sum(weights[place:])
                budget_s = max(budget_s, _LEAST_BATCH_S) if len(batches) > 1 else budget_s
                room = prepare(batch)
                is_cut_short = batch is not batches[-1] and time.monotonic() + budget_s > deadline
                left_s -= self._search_batch(batch, room, budget_s, sum(weights), is_cut_short or batch is batches[-1])
                if is_cut_short and self.ended != "interrupt":
                    self.ended = "budget"
                    break
        except KeyboardInterrupt:
            self.ended = "interrupt"
        self._workers.close()

    def _search_batch(
        self, tasks: list[Task], room: int | None, budget_s: float, total_us: float, is_last: bool
    ) -> float:
        """Returns what it has spent of its budget."""
        if self.gpu:
            torch.cuda.synchronize()
        for timer in self._workers.timers if room else ():
            timer.ask("limit_memory", room)
        settings = replace(self.settings, budget_s=budget_s)
        search = Search(tasks, self._workers, settings, self._store, self.target, self.platform, total_us)
        ended, spent_s = search.run(), search.spent_s
        self.ended = self.ended if ended == "finished" else ended
        if is_last or ended == "interrupt":
            self._workers.stop_compiling()
        if not self.gpu:
            return spent_s
        self._search_s, home, judged = (self._search_s or 0) + search.elapsed_s, self._workers.timers[0], 0
        try:
            for task in tasks:
                finalists.OutputChecker(task, home, search.record).decide()
                judged += 1
            if room:
                for timer in self._workers.timers:
                    timer.close_jobs()
            if is_last:
                if room:
                    home.ask("limit_memory", room)
                self._copy_rate = home.ask("copy_rate").result().value
        except KeyboardInterrupt:
            self.ended = "interrupt"
            for task in tasks[judged:]:
                task.finalists = finalists.best_so_far(task)
        for task in tasks:
            task.job = task.job and replace(task.job, buffers=())
        return spent_s

    def record(self, tasks: list[Task], **fields: Any) -> TuningRecord:
        self.programs = {
            (task.about.key, *key): task.candidate(trial).program
            for task in tasks
            for key, trial in task.trials.items()
            if trial.registers is not None
        }
        notes = (*fields.pop("notes", ()), *(note for task in tasks for note in task.notes))
        return TuningRecord(
            basis="measured" if self.gpu else "compiled",
            platform=self.platform,
            date=datetime.date.today().isoformat(),
            strategy=self.settings.strategy,
            kernels=tuple(map(_kernel_record, tasks)),
            ended=self.ended,
            search_s=self._search_s,
            copy_bytes_per_us=self._copy_rate,
            notes=notes,
            **fields,
        )


def _kernel_record(task: Task) -> KernelTuning:
    trials = list(task.trials.values())
    if task.job is None:  # the order in which compilations end means nothing
        order = [(variant.name, identity(config)) for variant in task.variants for config in variant.space.configs]
        trials = [task.trials[key] for key in order if key in task.trials]
    unsettled = "it disagrees with another config, and the tuning was interrupted before that was settled"
    trials = [
        replace(t, status="wrong", median_us=None, reason=unsettled) if t.status == "disputed" else t for t in trials
    ]
    rewritten = {trial.variant for trial in trials} - {DEFAULT}
    winning = task.variant(task.finalists[0].variant if task.finalists else DEFAULT)
    return replace(
        task.about,
        trials=tuple(trials),
        finalists=tuple(task.finalists),
        space_size=sum(len(variant.space) for variant in task.variants),
        variant_sources={variant.name: variant.source for variant in task.variants if variant.name in rewritten},
        winning_source=winning.source,
        winning_key=winning.key,
        explanation=winning.explanation,
    )


def describe_arguments(tensors: Sequence[torch.Tensor]) -> str:
    """'bfloat16[4096, 768], int64[4096]', for the first few."""
    words = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors[:4]]
    return ", ".join(words + ["..."] * (len(tensors) > 4))
